"""The one place that decides whether a module may read its layers' weights instead of calling them."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from swinkit import ops
from swinkit.ops.selection import needs_standard_ops


def fused_steps(owner: nn.Module, x: Tensor, parts: Mapping[str, type[nn.Module]]) -> ops.Steps | None:
    """The steps that may replace `owner`'s calls to `parts`, or None if anyone could tell the difference.

    `parts` gives the exact class expected at each path, parents first. An adapter, a quantiser or a parametrisation
    changes a layer's class or its tensors' class; a hook or a replaced `forward` must run.
    """
    if torch.compiler.is_compiling() or needs_standard_ops() or type(x) is not Tensor:
        return None
    steps = ops.steps_for(x)
    if steps is None or torch_module._has_any_global_hook():
        return None
    found: dict[str, nn.Module] = {"": owner}
    for path, kind in parts.items():
        parent, _, name = path.rpartition(".")
        part = found[parent]._modules.get(name)
        if part is None or type(part) is not kind or not _is_plain(part, x):
            return None
        found[path] = part
    return steps


def _is_plain(part: nn.Module, x: Tensor) -> bool:
    if part._forward_hooks or part._forward_pre_hooks or part._backward_hooks or part._backward_pre_hooks:
        return False
    if "forward" in part.__dict__ or (type(part) is nn.LayerNorm and part.bias is None):
        return False
    autocast = torch.is_autocast_enabled(x.device.type)
    return all(
        type(tensor) in (nn.Parameter, Tensor) and tensor.device == x.device and (autocast or tensor.dtype == x.dtype)
        for tensor in part._parameters.values()
        if tensor is not None
    )


def linear(layer: nn.Linear) -> ops.Linear:
    return ops.Linear(layer.weight, layer.bias)


def norm(layer: nn.LayerNorm) -> ops.Norm:
    return ops.Norm(layer.weight, layer.bias, layer.eps)
