"""What every implementation of the fused steps takes. `reference.py` defines what they compute."""

from typing import NamedTuple, Protocol

from torch import Tensor

MASK = -100.0  # added to the logit of two tokens that share a window only because of the cyclic shift


class Window(NamedTuple):
    """The square windows of one block."""

    size: int
    shift: int = 0
    keep_shift: bool = False  # shift even along an axis that one window covers, as detection backbones do

    def shifts(self, height: int, width: int) -> tuple[int, int]:
        """The shift along each axis of a map of this size."""
        return (
            self.shift if self.keep_shift or height > self.size else 0,
            self.shift if self.keep_shift or width > self.size else 0,
        )


class Linear(NamedTuple):
    weight: Tensor  # (out, in)
    bias: Tensor | None


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor
    eps: float


class Block(NamedTuple):
    """One transformer block as plain tensors."""

    norm1: Norm
    qkv: Linear
    proj: Linear
    norm2: Norm
    fc1: Linear
    fc2: Linear
    heads: int
    window: Window | None = None  # None is ViT's global attention over (B, N, C)
    table: Tensor | None = None  # ((2M - 1)², heads): the bias of each offset, query minus key, rows first
    scale: Tensor | None = None  # (heads,): makes the attention cosine, as in V2
    post_norm: bool = False  # each norm follows its branch, as in V2
    keep1: Tensor | None = None  # (B,): drop path's factor on the attention branch
    keep2: Tensor | None = None  # (B,): the same on the MLP


class Steps(Protocol):
    """A device's fused steps. They are differentiable, change no input and keep nothing between calls."""

    def block(self, x: Tensor, block: Block) -> Tensor:
        """A whole block, on (B, H, W, C) or, without a window, on (B, N, C)."""

    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear, post_norm: bool) -> Tensor:
        """A norm and a linear layer over the last axis; the norm comes second if `post_norm`."""
