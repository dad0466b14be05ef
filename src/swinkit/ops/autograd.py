"""Puts a kernel's forward and backward pair into autograd."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import TreeSpec, tree_any_only, tree_flatten, tree_unflatten


class Step(NamedTuple):
    """A function of tensors and settings, which may be nested in named tuples, in three forms."""

    reference: Callable[..., Tensor]
    forward: Callable[..., tuple[Tensor, Sequence[Tensor | None]]]  # (keep, *arguments): result, what backward needs
    backward: Callable[..., tuple[Any, ...]]  # (grad, kept, *arguments): a gradient in the place of each tensor

    def __call__(self, *arguments: Any) -> Tensor:
        if not needs_gradient(*arguments):
            return self.forward(False, *arguments)[0]
        leaves, spec = tree_flatten(arguments)
        return _Recorded.apply(self, spec, *leaves)


def needs_gradient(*arguments: Any) -> bool:
    return torch.is_grad_enabled() and tree_any_only(Tensor, lambda tensor: tensor.requires_grad, arguments)


def gradients_by_reference(
    function: Callable[..., Tensor], inputs: Sequence[Any], needed: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """The gradients of `function(*inputs)` with a graph of their own, for `create_graph=True`. Kernels give none."""
    # Through aliases, so that an input which depends on another, or is given twice, counts once in each place.
    inputs = [value.view_as(value) if need else value for value, need in zip(inputs, needed, strict=True)]
    wanted = [value for value, need in zip(inputs, needed, strict=True) if need]
    with sdpa_kernel(SDPBackend.MATH):  # the only one with a second derivative
        result = function(*inputs)
    grads = iter(torch.autograd.grad(result, wanted, grad, create_graph=True, allow_unused=True))
    return [next(grads) if need else None for need in needed]


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, spec: TreeSpec, *leaves: Any) -> Tensor:
        result, kept = step.forward(True, *tree_unflatten(leaves, spec))
        ctx.step, ctx.spec = step, spec
        ctx.settings = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        ctx.save_for_backward(*(leaf if isinstance(leaf, Tensor) else None for leaf in leaves), *kept)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        leaves = [setting if tensor is None else tensor for tensor, setting in zip(saved, ctx.settings, strict=False)]
        if torch.is_grad_enabled():

            def reference(*leaves: Any) -> Tensor:
                return ctx.step.reference(*tree_unflatten(leaves, ctx.spec))

            return None, None, *gradients_by_reference(reference, leaves, needed, grad)
        # Unpacked tensors do not reliably say whether they need a gradient, so the step is told through fresh aliases.
        marked = [
            leaf.detach().requires_grad_(need) if isinstance(leaf, Tensor) else leaf
            for leaf, need in zip(leaves, needed, strict=True)
        ]
        grads = ctx.spec.flatten_up_to(ctx.step.backward(grad, saved[len(leaves) :], *tree_unflatten(marked, ctx.spec)))
        return None, None, *(grad if need else None for grad, need in zip(grads, needed, strict=True))
