"""Reading maps out of a classifier with hooks. All of them are on its own grids of tokens.

No attention is computed here. Its output is linear in the values, so the gradient of an output token with respect to
the values is that token's row of weights: in place, with shift and padding undone, and with no N x N matrix.
"""

import copy
from functools import partial
from itertools import chain
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from swinkit._errors import UsageError
from swinkit.models import Backbone, backbone_of
from swinkit.models.backbones.layers import Block
from swinkit.models.backbones.swin import WindowAttention


class Grid(NamedTuple):
    values: np.ndarray  # (rows, columns), one a token
    stride: int  # the side of a token, in the input's pixels


class BlockAttention(NamedTuple):
    stage: int
    block: int
    weights: Grid
    window: int  # its side, in tokens
    shifts: tuple[int, int]  # where the first whole window starts: row, column


class ProbeOutput(NamedTuple):
    """One image's logits and maps."""

    logits: Tensor
    class_index: int
    heat: Grid
    rollout: Grid | None
    attention: tuple[BlockAttention, ...]


class Probe:
    """Works on a frozen copy that shares the model's tensors, so the model gets no hook and no gradient."""

    def __init__(self, model: nn.Module, attention: bool) -> None:
        # A compiled or PEFT model is a wrapper around ours.
        self.model = frozen = _frozen_copy(backbone_of(model))
        frozen.checkpointing = False
        self._activations: dict[nn.Module, Tensor] = {}
        self._layer = frozen.grad_cam_layer()
        self._layer.register_forward_hook(self._save_output)
        if frozen.config.class_tokens:
            frozen.get_submodule("norm").register_forward_hook(_detach_norm_scale)
        blocks = [part for part in frozen.modules() if isinstance(part, Block)]
        self._blocks = blocks if attention or frozen.config.class_tokens else []
        for block in self._blocks:
            block.attn.qkv.register_forward_hook(self._save_output)
            block.attn.proj.register_forward_pre_hook(partial(self._save_input, cut=block.attn.qkv is not self._layer))

    def read(self, x: Tensor, index: int | None, points: list[tuple[int, int]]) -> list[ProbeOutput]:
        """`index` is the class, or None for each image's best. `points` is empty, or an (x, y) in each input."""
        try:
            with torch.inference_mode(False), torch.enable_grad():
                logits = self.model(x.clone()).float()  # autograd refuses inference tensors, but not their clones
                chosen = logits.argmax(1) if index is None else torch.full_like(logits[:, 0], index, dtype=torch.long)
                heat = self._grids(self._grad_cam(logits, chosen), x)
                rollout = self._grids(self._rollout(), x) if self.model.config.class_tokens else [None] * len(x)
                attention = self._window_attention(points) if points else [()] * len(x)
        finally:
            self._activations.clear()
        return list(map(ProbeOutput, logits.detach().cpu(), chosen.tolist(), heat, rollout, attention))

    def _save_output(self, layer: nn.Module, _: object, output: Tensor) -> None:
        self._activations[layer] = output.requires_grad_()

    def _save_input(self, layer: nn.Module, inputs: tuple[Tensor], cut: bool) -> Tensor:
        """Cutting the graph here leaves only the attention itself in memory."""
        self._activations[layer] = inputs[0]
        return inputs[0].detach() if cut else inputs[0]

    def _grad_cam(self, logits: Tensor, chosen: Tensor) -> Tensor:
        """Features times their gradients, (B, patches). In a Swin every token has the same gradient, as Grad-CAM
        assumes. In a ViT each has its own, scaled by the attention that it gets, so the gradients are not averaged.
        """
        if not logits.requires_grad:
            raise UsageError("This model gives no gradients, as a quantised one does not. Explain its float original.")
        if not self.model.multi_label:
            logits = logits - logits.mean(1, keepdim=True)  # a softmax ignores what all classes share
        tokens = self._activations[self._layer]
        (gradient,) = torch.autograd.grad(logits.gather(1, chosen[:, None]).sum(), tokens, retain_graph=True)
        return self.model.grad_cam_patches(tokens.detach().float() * gradient).sum(-1).relu()

    def _rollout(self) -> Tensor:
        """From the tokens that the heads read, back through every block. (B, patches)."""
        config = self.model.config
        flow = torch.zeros_like(self._activations[self._layer][..., 0], dtype=torch.float32)
        flow[:, : config.class_tokens] = 1 / config.class_tokens
        for block in reversed(self._blocks):
            flow = (flow + self._attended(block, flow)) / 2  # half passes by the residual branch
        return flow[:, config.prefix :]

    def _window_attention(self, points: list[tuple[int, int]]) -> list[tuple[BlockAttention, ...]]:
        found = []
        for number, blocks in enumerate(self.model.stage_blocks()):
            stride = self.model.feature_strides[number]
            for place, block in enumerate(cast(list[Block], blocks)):
                queries = torch.zeros_like(self._activations[block.attn.proj][..., 0])
                _, rows, columns = queries.shape
                for image, (x, y) in enumerate(points):
                    queries[image, y // stride, x // stride] = 1
                window = cast(WindowAttention, block.attn).window
                maps = self._attended(block, queries)[:, :rows, :columns].cpu().numpy()
                shifts = window.shifts(rows, columns)
                found.append([BlockAttention(number, place, Grid(one, stride), window.size, shifts) for one in maps])
        return list(zip(*found, strict=True))

    def _attended(self, block: Block, queries: Tensor) -> Tensor:
        """Weights on the query tokens, times the block's attention matrix averaged over its heads."""
        qkv, mixed = self._activations[block.attn.qkv], self._activations[block.attn.proj]
        (gradient,) = torch.autograd.grad(mixed, qkv, queries[..., None].expand_as(mixed).to(mixed.dtype))
        return _values(gradient).float().mean(-1)

    def _grids(self, maps: Tensor, x: Tensor) -> list[Grid]:
        stride = self.model.feature_strides[-1]
        return [Grid(values, stride) for values in maps.unflatten(1, (-(-x.shape[2] // stride), -1)).cpu().numpy()]


def _values(qkv: Tensor) -> Tensor:
    return qkv.chunk(3, -1)[2]


def _detach_norm_scale(norm: nn.LayerNorm, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """The same output, with the gradient that it would have if the norm divided by a constant.

    LayerNorm is scale-invariant, so its true gradient is zero along the token itself. That direction holds the evidence
    for a confident answer, and without it the heat would fall on the background.
    """
    divisor = (inputs[0].float().var(-1, correction=0, keepdim=True) + norm.eps).sqrt()
    return output + ((output - norm.bias).detach() * (divisor / divisor.detach() - 1)).to(output.dtype)


@torch.inference_mode(False)
def _frozen_copy(model: Backbone) -> Backbone:
    shared = {}
    for tensor in chain(model.parameters(), model.buffers()):
        data = tensor.detach().clone() if tensor.is_inference() else tensor.detach()  # autograd refuses the former
        shared[id(tensor)] = nn.Parameter(data, requires_grad=False) if isinstance(tensor, nn.Parameter) else data
    return copy.deepcopy(model, shared)
