"""Finds the Swin blocks in a model, and decides for each whether swinkit can take it over."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from torch import nn

from swinkit._errors import UsageError
from swinkit.integrations.blocks import Patch
from swinkit.integrations.libraries import ADAPTERS
from swinkit.integrations.libraries.base import Adapter
from swinkit.integrations.probe import Mismatch, check_block, kind_of
from swinkit.models import fusion
from swinkit.models.backbones.layers import Block


@dataclass(frozen=True, repr=False)
class Report:
    """What `patch` did. Blocks go by their names in `named_modules`."""

    taken: dict[str, str] = field(default_factory=dict)  # the library of each block that swinkit runs
    left: dict[str, str] = field(default_factory=dict)  # why each other block was left alone
    kernel: str = ""

    def __repr__(self) -> str:
        libraries = f" ({', '.join(dict.fromkeys(self.taken.values()))})" if self.taken else ""
        summary = f"swinkit runs {len(self.taken)} of {len(self.taken) + len(self.left)} Swin blocks{libraries}."
        return "\n".join([summary, *self.reasons(), f"Kernel: {self.kernel}."])

    def reasons(self) -> list[str]:
        first = {reason: name or "the model" for name, reason in reversed(self.left.items())}
        return [
            f"Left {first[reason]}{f' and {count - 1} more' if count > 1 else ''}: {reason}."
            for reason, count in Counter(self.left.values()).items()
        ]


def find_blocks(model: nn.Module) -> tuple[list[Adapter], Report]:
    """An adapter for each block of another library that passed the probe."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"This takes a torch.nn.Module, not a {type(model).__name__}.")
    adapters, report = [], Report()
    verdicts: dict[Hashable, Adapter | Mismatch] = {}
    for name, block in _candidates(model):
        if isinstance(block, Block):
            report.taken[name] = "swinkit"
            continue
        try:
            adapters.append(_adapter_for(block, verdicts))
            report.taken[name] = adapters[-1].library
        except Mismatch as reason:
            report.left[name] = str(reason)
    if not (report.taken or report.left):
        raise UsageError(
            f"This {type(model).__name__} holds no Swin block. swinkit knows those of timm, torchvision, transformers, "
            "mmdet, mmseg and the authors."
        )
    return adapters, report


def _candidates(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The innermost modules that have shifted windows, and a norm of their own."""

    def is_block(module: nn.Module) -> bool:
        if isinstance(module, Block) or any(adapter.recognises(module) for adapter in ADAPTERS):
            return True
        return hasattr(module, "shift_size") and any("norm" in name for name, _ in module.named_children())

    found = {module: name for name, module in model.named_modules() if is_block(module)}
    for module, name in found.items():
        if not any(inner in found for inner in module.modules() if inner is not module):
            yield name, module


def _adapter_for(block: nn.Module, verdicts: dict[Hashable, Adapter | Mismatch]) -> Adapter:
    if patch := Patch.of(block):
        return patch.adapter
    if "forward" in vars(block):
        raise Mismatch("something else has replaced its forward")
    options = [kind(block) for kind in ADAPTERS if kind.recognises(block)]
    if not options:
        raise Mismatch(f"swinkit does not know the layout of {type(block).__name__}")
    _check_layers(options[0])
    if (kind := kind_of(block)) not in verdicts:
        verdicts[kind] = _first_that_passes(options)
    verdict = verdicts[kind]
    if isinstance(verdict, Mismatch):
        raise verdict
    return type(verdict)(block)


def _check_layers(adapter: Adapter) -> None:
    """Subclasses such as mmcv's Linear are allowed here, and the probe checks what they compute."""
    block = adapter.block
    for kind, paths in (nn.LayerNorm, adapter.layers.norms), (nn.Linear, adapter.layers.linears):
        for path in paths:
            layer = block.get_submodule(path)
            if not isinstance(layer, kind) or any(True for _ in layer.children()):
                raise Mismatch(
                    f"its {path} is a {type(layer).__module__}.{type(layer).__name__}, not a {kind.__name__}"
                )
    device = next(block.parameters()).device
    if device.type == "meta":
        raise Mismatch("its weights are not loaded")
    if not fusion.are_plain(block, fusion.parts_of(block), device, None):
        raise Mismatch("one of its layers has a hook, a replaced forward, quantised weights or a norm with no bias")


def _first_that_passes(options: list[Adapter]) -> Adapter | Mismatch:
    reasons = []
    for adapter in options:
        try:
            check_block(adapter)
            return adapter
        except Mismatch as reason:
            reasons.append(Mismatch(str(reason)))
    return min(reasons, key=lambda reason: str(reason).startswith("the probe raised"))  # prefer a plain mismatch
