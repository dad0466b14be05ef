"""Random operands for window attention and for whole blocks."""

from typing import NamedTuple

import torch
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map_only

from swinkit.ops import Block, Linear, Norm, Window


class AttentionCase(NamedTuple):
    qkv: torch.Tensor
    pad: torch.Tensor | None
    table: torch.Tensor | None
    scale: torch.Tensor | None
    heads: int
    window: Window

    def to(self, dtype):
        return as_leaves(self, dtype)


def as_leaves(operands, dtype):
    """The same operands in another type, as tensors that gather gradients."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(dtype).requires_grad_(), operands)


def tensors(operands):
    return [leaf for leaf in tree_leaves(operands) if isinstance(leaf, torch.Tensor)]


def _sampler(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    return lambda *shape: torch.randn(shape, generator=generator)


@st.composite
def _windows(draw, largest):
    height = draw(st.integers(1, largest))
    width = draw(st.just(height) | st.integers(1, largest))
    down, right = draw(st.integers(0, height - 1)), draw(st.integers(0, width - 1))
    keep_shift, shift_first = draw(st.booleans()), draw(st.booleans())
    return Window(height, width, down, right, keep_shift, shift_first, mask=draw(st.sampled_from([-100.0, -2.0])))


def _strided(draw, randn, *shape):
    layout = draw(st.sampled_from(["contiguous", "channels first", "sliced"]))
    if layout == "channels first":
        return randn(shape[0], shape[-1], *shape[1:-1]).movedim(1, -1)
    return randn(*shape[:-1], shape[-1] + 3)[..., 1:-2] if layout == "sliced" else randn(*shape)


@st.composite
def attention_cases(draw, largest_window=24, largest_side=40, largest_head=70):
    randn, window = _sampler(draw), draw(_windows(largest_window))
    heads, sides = draw(st.integers(1, 3)), st.integers(1, largest_side)
    channels = 3 * heads * draw(st.integers(2, largest_head))
    return AttentionCase(
        _strided(draw, randn, draw(st.integers(1, 2)), draw(sides), draw(sides), channels),
        randn(channels) if draw(st.booleans()) else None,
        randn(window.table_rows, heads) if draw(st.booleans()) else None,
        10 * randn(heads).sigmoid() if draw(st.booleans()) else None,
        heads,
        window,
    )


def _linear(draw, randn, inputs, outputs):
    return Linear(randn(outputs, inputs) / inputs**0.5, randn(outputs) if draw(st.booleans()) else None)


def _norm(randn, width):
    return Norm(1 + 0.3 * randn(width), randn(width), 1e-3)


@st.composite
def block_cases(draw):
    randn, window, heads = _sampler(draw), draw(st.none() | _windows(8)), draw(st.integers(1, 3))
    width, hidden = heads * draw(st.sampled_from([7, 16, 32, 37, 133])), draw(st.sampled_from([5, 64, 203, 800]))
    batch, sides = draw(st.integers(1, 3)), [draw(st.sampled_from([1, 3, 7, 14, 17])) for _ in range(2)]
    keep1, keep2 = (2.0 * (randn(batch) > -0.5) if draw(st.booleans()) else None for _ in range(2))
    block = Block(
        _norm(randn, width),
        _linear(draw, randn, width, 3 * width),
        _linear(draw, randn, width, width),
        _norm(randn, width),
        _linear(draw, randn, width, hidden),
        _linear(draw, randn, hidden, width),
        heads,
        window,
        randn(window.table_rows, heads) if window and draw(st.booleans()) else None,
        10 * randn(heads).sigmoid() if window and draw(st.booleans()) else None,
        draw(st.booleans()),
        keep1,
        keep2,
    )
    return _strided(draw, randn, batch, *(sides if window else [sides[0] * sides[1]]), width), block


@st.composite
def norm_linear_cases(draw):
    randn, post_norm = _sampler(draw), draw(st.booleans())
    inputs, outputs = draw(st.integers(3, 900)), draw(st.integers(3, 500))
    x = _strided(draw, randn, 1, 1, draw(st.integers(1, 400)), inputs)
    return x, _norm(randn, outputs if post_norm else inputs), _linear(draw, randn, inputs, outputs), post_norm


def random_layer(outputs, inputs):
    return Linear(torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs))


def random_norm(width):
    return Norm(1 + 0.3 * torch.randn(width), 0.3 * torch.randn(width), 1e-3)


def random_block(width, heads, window, post_norm=False):
    table = window and torch.randn(window.table_rows, heads)
    qkv, proj = random_layer(3 * width, width), random_layer(width, width)
    fc1, fc2 = random_layer(4 * width, width), random_layer(width, 4 * width)
    return Block(random_norm(width), qkv, proj, random_norm(width), fc1, fc2, heads, window, table, None, post_norm)
