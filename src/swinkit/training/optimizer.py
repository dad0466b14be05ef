"""Which parameters learn, at what rate and with what decay; and the optimisers that move them."""

import math
from collections.abc import Iterable
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor, nn

from swinkit._errors import UsageError
from swinkit.models import Backbone, backbone_of
from swinkit.tasks.options import Optimization, Tuning


def _depths(backbone: Backbone) -> dict[Tensor, int]:
    """Each parameter's depth: 0 before the first block, n in the nth, and one more after the last. The head has none.

    A layer between two blocks, such as a patch merging, goes with the block that it feeds.
    """
    blocks = chain.from_iterable(backbone.stage_blocks())
    in_blocks = {parameter: depth for depth, block in enumerate(blocks, 1) for parameter in block.parameters()}
    depths: dict[Tensor, int] = {}
    last_block = 0
    for name, parameter in backbone.named_parameters():
        if parameter in in_blocks:
            depths[parameter] = last_block = in_blocks[parameter]
        elif name.split(".")[0] not in backbone.config.head_layers:
            depths[parameter] = last_block + 1 if last_block else 0
    return depths


def freeze(model: nn.Module, tuning: Tuning) -> None:
    backbone = backbone_of(model)
    depths, ends = _depths(backbone), list(accumulate(map(len, backbone.stage_blocks())))
    if tuning.freeze > len(ends):
        raise UsageError(f"freeze is {tuning.freeze}, but this model has {len(ends)} stages.")
    deepest = ends[tuning.freeze - 1] if tuning.freeze else -1
    for name, parameter in backbone.named_parameters():
        tuned = tuning.tune == "all" or (tuning.tune == "biases" and name.endswith("bias"))
        if parameter in depths and (depths[parameter] <= deepest or not tuned):
            parameter.requires_grad_(False)


class Optimizer:
    """AdamW, or Muon for the backbone's matrices beside AdamW for the rest."""

    def __init__(self, model: nn.Module, tuning: Tuning, options: Optimization, total_batch: int) -> None:
        self.named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        backbone = backbone_of(model)
        depths, bias_tables = _depths(backbone), set(backbone.bias_tables())
        top = max(depths.values())
        scale = total_batch / (options.lr_batch or total_batch)
        groups: dict[tuple[bool, float, float], list[Tensor]] = {}
        for name, parameter in self.named.items():
            lr, decay = tuning.head_lr, tuning.head_weight_decay
            if parameter in depths:
                lr, decay = options.lr * tuning.layer_decay ** (top - depths[parameter]), options.weight_decay
            if options.bias_table_lr and parameter in bias_tables:
                lr = options.bias_table_lr
            decays = parameter.ndim > 1 and not any(word in name for word in backbone.no_weight_decay)
            muon = options.optimizer == "muon" and decays and parameter.ndim == 2 and parameter in depths
            groups.setdefault((muon, lr * scale, decay if decays else 0.0), []).append(parameter)

        def of_kind(muon: bool) -> list[dict[str, Any]]:
            return [
                {"params": members, "lr": lr, "peak_lr": lr, "weight_decay": decay}
                for (kind, lr, decay), members in groups.items()
                if kind == muon
            ]

        self.peak_lr = options.lr * scale
        self.parts: list[torch.optim.Optimizer] = [torch.optim.AdamW(of_kind(False), fused=True)]
        if matrices := of_kind(True):
            self.parts.append(Muon(matrices))

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for part in self.parts for group in part.param_groups]

    def step(self, factor: float, skip: Tensor | None = None) -> None:
        """One update, with every rate at `factor` times its peak. None is made if `skip` holds true."""
        if skip is not None and skip.device.type not in ("cpu", "cuda") and skip:  # `found_inf` is untested there
            return
        for group in self.param_groups:
            group["lr"] = group["peak_lr"] * factor
        for part in self.parts:
            # The attribute through which GradScaler has fused AdamW skip a step without waiting for the device.
            part.found_inf = None if skip is None else skip.float()  # type: ignore[attr-defined]
            part.step()

    def state_dict(self) -> dict[str, Tensor]:
        """Moments under their parameters' names, so that a saved state does not depend on the order of groups."""
        return {
            f"{name}/{key}": tensor
            for name, parameter in self.named.items()
            for part in self.parts
            for key, tensor in part.state.get(parameter, {}).items()
        }

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        owners = {
            parameter: part for part in self.parts for group in part.param_groups for parameter in group["params"]
        }
        for path, tensor in tensors.items():
            name, key = path.split("/")
            parameter = self.named[name]
            owners[parameter].state[parameter][key] = tensor.to(parameter.device, copy=True)


class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalised, and scaled to the size of AdamW's steps so that the same rates suit both.

    torch.optim.Muon always iterates in bf16, which most CPUs only emulate.
    """

    MOMENTUM = 0.95
    found_inf: Tensor | None = None

    def __init__(self, groups: Iterable[dict[str, Any]]) -> None:
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        if self.found_inf:
            return
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                momentum = state["momentum"].lerp_(weight.grad, 1 - self.MOMENTUM)
                update = _orthogonalise(weight.grad.lerp(momentum, self.MOMENTUM))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update, alpha=-group["lr"] * 0.2 * math.sqrt(max(weight.shape)))


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring all singular values close to 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    x = matrix / matrix.norm().clamp(min=1e-7)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
