"""The structs of csrc/, declared again for ctypes. The C++ declarations say what each field means."""

import ctypes
from collections.abc import Sequence
from ctypes import c_double as Double
from ctypes import c_int64 as Index
from ctypes import c_void_p as Pointer
from typing import Any

from torch import Tensor


class Struct(ctypes.Structure):
    """Filled by keyword. A tensor becomes its address, a field that is left out is zero, and a wrong name raises."""

    __slots__ = ("values",)

    def __init__(self, **fields: Any) -> None:
        self.values: dict[str, Any] = {}  # keeps the memory behind each address alive
        self.fill(**fields)

    def fill(self, **fields: Any) -> None:
        self.values |= fields
        for name, value in fields.items():
            if value is not None:
                setattr(self, name, value.data_ptr() if isinstance(value, Tensor) else value)


def array_of(items: Sequence[Struct]) -> Any:
    """A C array of copies of the items."""
    array: Any = (type(items[0]) * len(items))(*items)
    array.values = dict(enumerate(items))  # as in a Struct
    return array


def _struct(name: str, **fields: Any) -> type[Struct]:
    return type(name, (Struct,), {"_fields_": list(fields.items()), "__slots__": ()})


def _all(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


Threads = _struct("Threads", parallel_for=Pointer, count=Index)

# csrc/kernel.cpp
Norm = _struct("Norm", weight=Pointer, bias=Pointer, eps=Double)
Layer = _struct("Layer", weight=Pointer, bias=Pointer, outputs=Index, inputs=Index)
Map = _struct(
    "Map", data=Pointer, **_all(Index, "width is_bf16"), **_all(Pointer, "images factors"), image_tokens=Index
)
Output = _struct("Output", out=Pointer, scale=Pointer, base=Pointer)
NormJob = _struct("NormJob", x=Pointer, tokens=Index, norm=Norm, base=Pointer, out=Map)
NormBackwardJob = _struct(
    "NormBackwardJob",
    **_all(Map, "x grad"),
    tokens=Index,
    norm=Norm,
    bypass=Pointer,
    parts=Index,
    **_all(Pointer, "grad_x grad_parameters"),
    recompute=Index,
)
LinearJob = _struct("LinearJob", x=Pointer, tokens=Index, norm=Norm, layer=Layer, gelu=Index, output=Output)
MlpJob = _struct("MlpJob", x=Pointer, tokens=Index, norm=Norm, fc1=Layer, fc2=Layer, output=Output)
Operand = _struct("Operand", map=Map, norm=Norm, gelu=Index, sums_tokens=Index)
GemmJob = _struct(
    "GemmJob",
    **_all(Operand, "left right"),
    **_all(Index, "rows columns depth parts"),
    bias=Pointer,
    gelu_input=Map,
    base=Pointer,
    out=Map,
    left_totals=Pointer,
)
Bf16GemmJob = type("GemmJob", (GemmJob,), {"__slots__": ()})
Window = _struct("Window", **_all(Index, "height width down right keep_shift shift_first"), mask=Double)
AttentionJob = _struct(
    "AttentionJob",
    **_all(Pointer, "qkv pad table scale"),
    **_all(Index, "batch height width heads size"),
    window=Window,
    runs=Index,
    out=Pointer,
)
AttentionBackwardJob = _struct(
    "AttentionBackwardJob", forward=AttentionJob, **_all(Pointer, "grad grad_qkv grad_pad grad_table grad_scale")
)
RoiAlignJob = _struct(
    "RoiAlignJob",
    map=Pointer,
    **_all(Index, "batch height width channels"),
    regions=Pointer,
    **_all(Index, "count side samples"),
    scale=Double,
    pooled=Pointer,
    backward=Index,
)

# csrc/packed.cpp
PackedLayer = _struct("PackedLayer", data=Pointer, outputs=Index, inputs=Index, precision=Index)
PackJob = _struct("PackJob", weight=Pointer, bias=Pointer, layer=PackedLayer)
PatchesJob = _struct(
    "PatchesJob",
    x=Pointer,
    **_all(Index, "batch planes height width channels side stride margin rows columns"),
    **_all(Norm, "norm_before norm_after"),
    layer=PackedLayer,
    relu=Index,
    out=Pointer,
)
UpsampledTapsJob = _struct(
    "UpsampledTapsJob", taps=Pointer, **_all(Index, "batch rows columns channels height width"), out=Pointer
)
Block = _struct(
    "Block",
    **_all(Norm, "norm1 norm2"),
    **_all(PackedLayer, "qkv proj fc1 fc2"),
    **_all(Pointer, "pad table scale"),
    window=Window,
)
GlobalAttentionJob = _struct(
    "GlobalAttentionJob", qkv=Pointer, **_all(Index, "batch tokens heads head_size"), out=Pointer
)
BlocksJob = _struct(
    "BlocksJob",
    **_all(Pointer, "x out"),
    **_all(Index, "batch height width channels heads post_norm"),
    blocks=ctypes.POINTER(Block),
    count=Index,
    workspace=Pointer,
)

ENTRY_POINTS = {
    NormJob: "norm",
    NormBackwardJob: "norm_backward",
    LinearJob: "linear",
    MlpJob: "mlp",
    GemmJob: "gemm",
    Bf16GemmJob: "gemm_bf16",
    AttentionJob: "attention",
    AttentionBackwardJob: "attention_backward",
    RoiAlignJob: "roi_align",
    PackJob: "pack",
    PatchesJob: "patches",
    UpsampledTapsJob: "upsampled_taps",
    GlobalAttentionJob: "global_attention",
    BlocksJob: "blocks",
}
SIZE_CHECKED = (Threads, Block, *ENTRY_POINTS)  # every other struct is a field of one of these
