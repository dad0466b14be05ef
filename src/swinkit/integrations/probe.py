"""Compares a block's own `forward` with what swinkit would compute, before swinkit takes the block over.

The probe runs in float64, on a copy with random weights: real ones, such as V2's zeroed norms, may hide errors.
"""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from swinkit.integrations.blocks import has_dropout, run, understand
from swinkit.integrations.libraries.base import Adapter, Size
from swinkit.ops import reference

M = TypeVar("M", bound=nn.Module)

_TOLERANCE = 2e-6  # of the largest value. Some libraries take the softmax in float32; GELU's tanh form is off by 1e-4
_SETTINGS = (bool, int, float, str, tuple, list)
_DROP_PATH_RATES = ("drop_prob", "p")


class Mismatch(Exception):
    """Why a module is left alone."""


def kind_of(module: nn.Module) -> tuple[Any, ...]:
    """Equal for modules that differ only in their weights and their rates of drop path. One probe serves them all."""

    def settings(layer: nn.Module) -> dict[str, Any]:
        found = {name: value for name, value in vars(layer).items() if isinstance(value, _SETTINGS)}
        return found | {name: bool(found[name]) for name in _DROP_PATH_RATES if name in found}

    return (
        tuple((name, type(layer), repr(settings(layer))) for name, layer in module.named_modules()),
        tuple((name, tensor.shape) for name, tensor in module.named_parameters()),
        tuple((name, hash(tensor.cpu().double().numpy().tobytes())) for name, tensor in module.named_buffers()),
    )


@contextmanager
def probing() -> Iterator[None]:
    """Leaves the caller's random numbers alone, and turns any failure into a Mismatch."""
    try:
        with torch.random.fork_rng([]), torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(0)
            yield
    except Mismatch:
        raise
    except Exception as error:
        raise Mismatch(f"the probe raised {type(error).__name__}: {str(error).partition(chr(10))[0]}") from error


def random_copy(module: M) -> M:
    replacements: dict[int, Any] = {id(hooks): {} for hooks in (module._forward_hooks, module._forward_pre_hooks)}
    for name, tensor in module.named_parameters():
        values = torch.randn(tensor.shape, device="cpu").double()
        if name.endswith("logit_scale"):  # on both sides of its limit
            values = math.log(100) + torch.linspace(-2, 0.5, tensor.numel(), device="cpu").view_as(values).double()
        elif name.endswith("weight"):
            values = values * tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 1 + values / 4
        replacements[id(tensor)] = nn.Parameter(values)
    return copy.deepcopy(module, replacements).to("cpu", torch.float64).eval()


def compare(theirs: Any, ours: Any, what: str = "output") -> None:
    (expected, layout), (found, our_layout) = tree_flatten(theirs), tree_flatten(ours)
    if layout != our_layout or not (isinstance(expected[0], Tensor) and expected[0].shape == found[0].shape):
        raise Mismatch(f"its {what} has another form than a Swin's")
    error = float(((expected[0] - found[0]).abs().max() / expected[0].abs().max()).detach())
    if not error <= _TOLERANCE:
        raise Mismatch(f"its {what} differs from a Swin's on the probe")


def check_block(adapter: Adapter) -> None:
    """On a padded map, with gradients and then with drop path; and on a map that is one window high."""
    with probing():
        height, width = adapter.window_size
        adapter = type(adapter)(random_copy(adapter.block))
        _check_call(adapter, (2 * height - 1, 2 * width - 1), gradients=True)
        dropouts = [layer for layer in adapter.block.train().modules() if isinstance(layer, nn.Dropout)]
        if not has_dropout(adapter, dropouts):
            _check_call(adapter, (2 * height - 1, 2 * width - 1))
        adapter.block.eval()
        _check_call(adapter, (height, width + 1))


def _check_call(adapter: Adapter, size: Size, gradients: bool = False) -> None:
    block, channels = adapter.block, len(adapter.block.get_submodule(adapter.layers.norm1).weight)

    def tokens(size: Size) -> Tensor:
        return torch.randn(1, *size, channels, device="cpu").double()

    def ours(*arguments: Any) -> Any:
        call = understand(adapter, *arguments)
        if call is None:
            raise Mismatch("its window does not fit its map or its position bias")
        return run(adapter, call, lambda x, operands: reference.block(x, operands).contiguous())

    arguments, seed = adapter.example(size, tokens), torch.get_rng_state()

    def results(forward: Callable[..., Any]) -> tuple[Any, dict[str, Tensor | None]]:
        torch.set_rng_state(seed)
        block.zero_grad()
        x = arguments[0].detach().requires_grad_(gradients)
        with torch.set_grad_enabled(gradients):
            result = forward(x, *arguments[1:])
        if gradients:
            tree_flatten(result)[0][0].sin().sum().backward()
        return result, {"input": x.grad} | {name: tensor.grad for name, tensor in block.named_parameters()}

    (theirs, their_grads), (found, grads) = results(block.forward), results(ours)
    for name, grad in grads.items():
        if gradients and grad is None:
            raise Mismatch(f"it has a parameter that a Swin block lacks, {name}")
    compare(theirs, found)
    if gradients:
        compare(_joined(their_grads), _joined(grads), "gradient")


def _joined(grads: dict[str, Tensor | None]) -> Tensor:
    return torch.cat([grad.flatten() for grad in grads.values() if grad is not None])
