"""The one place that decides whether a module may read its layers' weights instead of calling them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from swinkit import ops
from swinkit.ops.selection import needs_standard_ops

_TENSORS = (nn.Parameter, Tensor)


class Part(NamedTuple):
    """A submodule whose call would be skipped: its name, its exact class and its own parts."""

    name: str
    kind: type[nn.Module]
    parts: "Parts" = ()


Parts = tuple[Part, ...]


def parts_of(module: nn.Module) -> Parts:
    """All its submodules, with the classes that they have now."""
    return tuple(Part(name, type(child), parts_of(child)) for name, child in module.named_children())


def fused_steps(owner: nn.Module, x: Tensor, parts: Parts) -> ops.Steps | None:
    """The steps that may replace `owner`'s calls to `parts`, if this device has any."""
    steps = None if needs_standard_ops() else ops.steps_for(x)
    return steps if steps and may_read_weights(owner, x, parts) else None


def may_read_weights(owner: nn.Module, x: Tensor, parts: Parts) -> bool:
    """Whether `owner` may read the weights of `parts` for this input, instead of calling them."""
    if needs_standard_ops() or type(x) is not Tensor or torch_module._has_any_global_hook():
        return False
    return are_plain(owner, parts, x.device, None if torch.is_autocast_enabled(x.device.type) else x.dtype)


def are_plain(owner: nn.Module, parts: Parts, device: torch.device, dtype: torch.dtype | None) -> bool:
    """False if a layer has a hook or a replaced `forward`, or if its class or its tensors' class has changed.

    Adapters, quantisers and parametrisations all do one of those.
    """
    for name, kind, inner in parts:
        part = owner._modules.get(name)
        if part is None or type(part) is not kind or "forward" in part.__dict__:
            return False
        if part._forward_hooks or part._forward_pre_hooks or part._backward_hooks or part._backward_pre_hooks:
            return False
        if isinstance(part, nn.LayerNorm) and (len(part.normalized_shape) > 1 or part._parameters.get("bias") is None):
            return False
        for tensor in part._parameters.values():
            if tensor is None:
                continue
            if type(tensor) not in _TENSORS or tensor.device != device or (dtype and tensor.dtype is not dtype):
                return False
        if inner and not are_plain(part, inner, device, dtype):
            return False
    return True


def linear(layer: nn.Linear) -> ops.Linear:
    return ops.Linear(layer.weight, layer.bias)


def norm(layer: nn.LayerNorm) -> ops.Norm:
    return ops.Norm(layer.weight, layer.bias, layer.eps)
