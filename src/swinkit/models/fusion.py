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


def fused_steps(owner: nn.Module, x: Tensor, parts: Parts) -> ops.Steps | None:
    """The steps that may replace `owner`'s calls to `parts`, or None if skipping those calls could matter.

    It could if an adapter, a quantiser or a parametrisation has changed a layer's class or its tensors' class, or if a
    layer has a hook or a replaced `forward`.
    """
    if needs_standard_ops() or type(x) is not Tensor:
        return None
    steps = ops.steps_for(x)
    if steps is None or torch_module._has_any_global_hook():
        return None
    device, dtype = x.device, None if torch.is_autocast_enabled(x.device.type) else x.dtype
    return steps if _are_plain(owner, parts, device, dtype) else None


def _are_plain(owner: nn.Module, parts: Parts, device: torch.device, dtype: torch.dtype | None) -> bool:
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
        if inner and not _are_plain(part, inner, device, dtype):
            return False
    return True


def linear(layer: nn.Linear) -> ops.Linear:
    return ops.Linear(layer.weight, layer.bias)


def norm(layer: nn.LayerNorm) -> ops.Norm:
    return ops.Norm(layer.weight, layer.bias, layer.eps)
