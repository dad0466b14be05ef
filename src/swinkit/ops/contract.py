"""What every implementation of the fused steps takes. `reference.py` defines what they compute."""

from typing import NamedTuple, Protocol

from torch import Tensor

MASK = -100.0  # added to the logit of two tokens that share a window only because of the cyclic shift


class Window(NamedTuple):
    """The windows of one block, and how far they are shifted along each axis."""

    height: int
    width: int
    down: int = 0
    right: int = 0
    keep_shift: bool = False  # shift even along an axis that one window covers, as detection backbones do
    shift_first: bool = False  # roll the map and then pad it, as timm does; the authors pad first
    mask: float = MASK  # finite

    @staticmethod
    def square(size: int, shift: int = 0, keep_shift: bool = False) -> "Window":
        return Window(size, size, shift, shift, keep_shift)

    @property
    def size(self) -> int:
        """The side of a square window, which is what swinkit's own models have."""
        assert self.height == self.width
        return self.height

    @property
    def table_rows(self) -> int:
        """The number of offsets between two tokens of a window."""
        return (2 * self.height - 1) * (2 * self.width - 1)

    def shifts(self, height: int, width: int) -> tuple[int, int]:
        """The shift along each axis of a map of this size."""
        return (
            self.down if self.keep_shift or height > self.height else 0,
            self.right if self.keep_shift or width > self.width else 0,
        )

    def padded(self, height: int, width: int) -> tuple[int, int]:
        """The size of a map once it is filled up to whole windows."""
        return (
            (height + self.height - 1) // self.height * self.height,
            (width + self.width - 1) // self.width * self.width,
        )


class Linear(NamedTuple):
    weight: Tensor  # (out, in)
    bias: Tensor | None

    def times(self, scale: Tensor) -> "Linear":
        """The layer whose outputs are this one's, each times its own factor."""
        return Linear(self.weight * scale[:, None], None if self.bias is None else self.bias * scale)


LayerScales = tuple[Tensor, Tensor]  # (C,) each: factors on the outputs of a block's proj and fc2, as in DINOv2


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
    table: Tensor | None = None  # (window.table_rows, heads): the bias of each offset, query minus key, rows first
    scale: Tensor | None = None  # (heads,): makes the attention cosine, as in V2
    post_norm: bool = False  # each norm follows its branch, as in V2
    keep1: Tensor | None = None  # (B,): drop path's factor on the attention branch
    keep2: Tensor | None = None  # (B,): the same on the MLP

    def scaled(self, scales: LayerScales | None) -> "Block":
        """With the layer scales folded into its weights."""
        return self._replace(proj=self.proj.times(scales[0]), fc2=self.fc2.times(scales[1])) if scales else self


class Steps(Protocol):
    """A device's fused steps. They are differentiable, change no input and keep nothing between calls."""

    def block(self, x: Tensor, block: Block, scales: LayerScales | None = None) -> Tensor:
        """A whole block, on (B, H, W, C) or, without a window, on (B, N, C)."""

    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear, post_norm: bool) -> Tensor:
        """A norm and a linear layer over the last axis; the norm comes second if `post_norm`."""
