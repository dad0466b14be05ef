"""What swinkit must know of another library's Swin block."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from swinkit import ops
from swinkit.models import fusion
from swinkit.models.backbones.swin import bias_without_keys, cosine_scale

Size = tuple[int, int]


class Layers(NamedTuple):
    """The paths of a block's layers. The defaults are the authors' names."""

    norm1: str = "norm1"
    qkv: tuple[str, ...] = ("attn.qkv",)  # or the three separate layers
    proj: str = "attn.proj"
    norm2: str = "norm2"
    fc1: str = "mlp.fc1"
    fc2: str = "mlp.fc2"

    @property
    def norms(self) -> tuple[str, ...]:
        return self.norm1, self.norm2

    @property
    def linears(self) -> tuple[str, ...]:
        return *self.qkv, self.proj, self.fc1, self.fc2


class Call(NamedTuple):
    """One call of a block, in the terms of `swinkit.ops`."""

    tokens: Tensor  # (B, H * W, C) or (B, H, W, C)
    size: Size  # of the map
    window: ops.Window


class Adapter(ABC):
    """It reads the block at every call, so it follows any change that the block's library makes to it."""

    library: ClassVar[str]
    layers: ClassVar[Layers] = Layers()
    attention_path: ClassVar[str] = "attn"  # of the module that holds the position bias
    attributes: ClassVar[tuple[str, ...]]  # the other paths by which a block is recognised
    parameters: ClassVar[tuple[str, ...]] = ()  # the name of `forward`'s first parameter after the tokens, if any

    def __init__(self, block: Any) -> None:
        self.block = block

    @classmethod
    def recognises(cls, block: nn.Module) -> bool:
        try:
            attrgetter(cls.attention_path, *cls.attributes, *cls.layers.norms, *cls.layers.linears)(block)
        except AttributeError:
            return False
        return tuple(signature_of(block).parameters)[2:3] == cls.parameters

    @abstractmethod
    def call(self, x: Tensor, *args: Any, **kwargs: Any) -> Call | None:
        """Takes what `forward` takes. None if the block's own code must run this call."""

    @abstractmethod
    def example(self, size: Size, tokens: Callable[[Size], Tensor]) -> tuple[Any, ...]:
        """Arguments for `forward`, with a map as near to `size` as the block takes. `tokens` gives (B, H, W, C)."""

    @abstractmethod
    def drop_paths(self) -> tuple[nn.Module | None, nn.Module | None]:
        """The drop path modules of the attention and of the MLP."""

    @property
    def window_size(self) -> Size:
        """The window that the position bias was made for."""
        return pair(self.attention.window_size)

    def result(self, tokens: Tensor) -> Any:
        """What `forward` returns."""
        return tokens

    def dropout_rates(self) -> list[float]:
        """The block's dropout rates that are plain numbers, and not `nn.Dropout` modules."""
        return []

    def uses_checkpointing(self) -> bool:
        return False

    @property
    def attention(self) -> Any:
        return attrgetter(self.attention_path)(self.block)

    @property
    def is_v2(self) -> bool:
        return hasattr(self.attention, "logit_scale")

    def operands(self, window: ops.Window) -> ops.Block:
        norm1, norm2 = map(fusion.norm, attrgetter(*self.layers.norms)(self.block))
        *qkv, proj, fc1, fc2 = map(fusion.linear, attrgetter(*self.layers.linears)(self.block))
        table, is_v2 = self.table(), self.is_v2
        scale = cosine_scale(self.attention.logit_scale) if is_v2 else None
        return ops.Block(norm1, self.qkv(*qkv), proj, norm2, fc1, fc2, table.shape[1], window, table, scale, is_v2)

    def qkv(self, *layers: ops.Linear) -> ops.Linear:
        attention, (layer,) = self.attention, layers
        if getattr(attention, "q_bias", None) is None:
            return layer
        return ops.Linear(layer.weight, bias_without_keys(attention.q_bias, attention.v_bias))

    def table(self) -> Tensor:
        attention = self.attention
        if not self.is_v2:
            return attention.relative_position_bias_table
        return 16 * attention.cpb_mlp(attention.relative_coords_table).flatten(0, -2).sigmoid()


def signature_of(module: nn.Module) -> inspect.Signature:
    """That of its class's `forward`, with `self`."""
    return _cached_signature(type(module).forward)


_cached_signature = cache(inspect.signature)


def pair(value: Any) -> Size:
    first, second = value if isinstance(value, tuple | list) else (value, value)
    return int(first), int(second)
