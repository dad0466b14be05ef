"""The block of mmdet and mmseg."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from swinkit import ops
from swinkit.integrations.libraries.base import Adapter, Call, Layers, Size, pair


class OpenMMLab(Adapter):
    library = "OpenMMLab"
    layers = Layers(qkv=("attn.w_msa.qkv",), proj="attn.w_msa.proj", fc1="ffn.layers.0.0", fc2="ffn.layers.1")
    attention_path = "attn.w_msa"
    attributes = ("attn.shift_size", "attn.drop", "ffn.dropout_layer")
    parameters = ("hw_shape",)

    def call(self, x: Tensor, hw_shape: Size) -> Call:
        attention = self.block.attn
        return Call(x, pair(hw_shape), ops.Window.square(attention.window_size, attention.shift_size, keep_shift=True))

    def example(self, size: Size, tokens: Callable[[Size], Tensor]) -> tuple[Any, ...]:
        return tokens(size).flatten(1, 2), size

    def drop_paths(self) -> tuple[nn.Module, nn.Module]:
        return self.block.attn.drop, self.block.ffn.dropout_layer

    def uses_checkpointing(self) -> bool:
        return getattr(self.block, "with_cp", False)
