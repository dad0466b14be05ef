"""Inference on weights that were rounded and packed once. Each class copies all that it needs, and never changes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swinkit.ops.contract import Block, Linear, Norm, Window
from swinkit.ops.cpu import structs
from swinkit.ops.cpu.builds import BUILDS
from swinkit.ops.cpu.kernel import check_attention
from swinkit.ops.cpu.library import Library, checked, norm_struct

_CODES = {"fp32": 0, "bf16": 1, "int8": 2}  # `Precision` in csrc/packed/formats.h


class BlockPrecisions(NamedTuple):
    qkv: str
    proj: str
    fc1: str
    fc2: str


class Patch(NamedTuple):
    """Where the square patches lie. Outside the map, values are zero."""

    side: int = 1
    stride: int = 1
    margin: int = 0  # on every edge of the map
    partial: bool = False  # whether a patch may also run over the right or the bottom margin

    def count(self, length: int) -> int:
        spare = length + 2 * self.margin - self.side + (self.stride - 1 if self.partial else 0)
        return max(spare // self.stride + 1, 0)


class _Packed:
    def __init__(self, library: Library) -> None:
        self.library = library
        self.nbytes = 0  # of the packed weights

    def _pack(self, layer: Linear, outputs: int, inputs: int, precision: str) -> structs.Struct:
        if precision == "bf16" and precision not in BUILDS[self.library.name].instructions:
            raise RuntimeError(f"The {self.library.name} kernel has no bf16.")
        shape = {"outputs": outputs, "inputs": inputs, "precision": _CODES[precision]}
        data = self.library.empty(self.library.ask("packed_bytes", structs.PackedLayer(**shape)) // 4).zero_()
        packed = structs.PackedLayer(data=data, **shape)
        weight, bias = checked(layer.weight, outputs, inputs), checked(layer.bias, outputs)
        self.library.run(structs.PackJob(weight=weight, bias=bias, layer=packed))
        self.nbytes += data.nbytes
        return packed


class PackedPatches(_Packed):
    """A linear layer over each patch of a map. Its inputs are in the order (planes, rows, columns, channels)."""

    def __init__(
        self,
        library: Library,
        layer: Linear,
        precision: str,
        patch: Patch,
        *,
        norm_before: Norm | None = None,
        norm_after: Norm | None = None,
        relu: bool = False,
    ) -> None:
        super().__init__(library)
        self.patch, self.precision = patch, precision
        self.outputs, self.inputs = layer.weight.shape
        self._fixed = {
            "layer": self._pack(layer, self.outputs, self.inputs, precision),
            "norm_before": _copy_norm(norm_before, self.inputs),
            "norm_after": _copy_norm(norm_after, self.outputs),
            "relu": relu,
            "side": patch.side,
            "stride": patch.stride,
            "margin": patch.margin,
        }

    def __call__(self, x: Tensor) -> Tensor:
        """From (B, planes, H, W, channels) to (B, rows, columns, outputs)."""
        batch, planes, height, width, channels = x.shape
        if planes * channels * self.patch.side**2 != self.inputs:
            raise RuntimeError(
                f"The layer expected {self.inputs // self.patch.side**2} channels, not {planes * channels}."
            )
        rows, columns = self.patch.count(height), self.patch.count(width)
        out = self.library.empty(batch, rows, columns, self.outputs)
        job = structs.PatchesJob(
            x=checked(x, *x.shape),
            batch=batch,
            planes=planes,
            height=height,
            width=width,
            channels=channels,
            rows=rows,
            columns=columns,
            out=out,
            **self._fixed,
        )
        if out.numel():
            self.library.run(job)
        return out


class PackedBlocks(_Packed):
    """Consecutive blocks of one `kind_of`, run in one call."""

    def __init__(self, library: Library, blocks: Sequence[Block], precisions: Sequence[BlockPrecisions]) -> None:
        super().__init__(library)
        (self._kind,) = {kind_of(block) for block in blocks}
        self.precisions = tuple(precisions)
        self._blocks = structs.array_of([self._pack_block(*pair) for pair in zip(blocks, precisions, strict=True)])

    def _pack_block(self, block: Block, precisions: BlockPrecisions) -> structs.Struct:
        channels, heads, _, _ = self._kind
        check_attention(3 * channels, heads, block.window)
        hidden = len(block.fc1.weight)
        return structs.Block(
            norm1=_copy_norm(block.norm1, channels),
            norm2=_copy_norm(block.norm2, channels),
            qkv=self._pack(block.qkv, 3 * channels, channels, precisions.qkv),
            proj=self._pack(block.proj, channels, channels, precisions.proj),
            fc1=self._pack(block.fc1, hidden, channels, precisions.fc1),
            fc2=self._pack(block.fc2, channels, hidden, precisions.fc2),
            pad=_copy(block.qkv.bias, 3 * channels),
            table=_copy(block.table, block.window.table_rows, heads) if block.window else None,
            scale=_copy(block.scale, heads),
            window=block.window and structs.Window(**block.window._asdict()),
        )

    def __call__(self, x: Tensor, window: Window | None = None) -> Tensor:
        """On (B, H, W, C) or, without a window, on (B, N, C). `window` gives all the blocks another shift or mask."""
        batch, height, width, _ = x.shape if self._kind.window else x[:, None].shape
        out = self.library.empty(*x.shape)
        job = structs.BlocksJob(
            x=checked(x, *x.shape[:-1], self._kind.channels),
            out=out,
            batch=batch,
            height=height,
            width=width,
            blocks=self._with_window(window) if window else self._blocks,
            count=len(self._blocks),
            channels=self._kind.channels,
            heads=self._kind.heads,
            post_norm=self._kind.post_norm,
        )
        if out.numel():
            threads = torch.get_num_threads()  # read once, since the workspace's size depends on it
            job.fill(workspace=self.library.empty(self.library.ask("blocks_workspace", job, threads)))
            self.library.run(job, threads)
        return out

    def _with_window(self, window: Window) -> Any:
        check_attention(3 * self._kind.channels, self._kind.heads, window)
        if window[:2] != self._kind.window:
            raise RuntimeError(f"The blocks were packed for windows of {self._kind.window}, not {window[:2]}.")
        blocks = type(self._blocks).from_buffer_copy(self._blocks)  # other threads may be running the originals
        for block in blocks:
            block.window = structs.Window(**window._asdict())
        return blocks


def add_upsampled_taps(library: Library, out: Tensor, taps: Tensor) -> None:
    """Upsample and shift the nine maps in `taps` (B, rows, columns, 9C), and add them to `out` (B, H, W, C)."""
    (batch, height, width, channels), (rows, columns) = out.shape, taps.shape[1:3]
    if checked(out, *out.shape) is not out or 0 in (rows, columns):
        raise RuntimeError("The CPU kernel expected a contiguous map to add to, and a map with cells to upsample.")
    job = structs.UpsampledTapsJob(
        taps=checked(taps, batch, rows, columns, 9 * channels),
        batch=batch,
        rows=rows,
        columns=columns,
        channels=channels,
        height=height,
        width=width,
        out=out,
    )
    library.run(job)


class BlockKind(NamedTuple):
    """What the blocks of one call have in common."""

    channels: int
    heads: int
    window: tuple[int, int] | None  # its height and width; None is global attention
    post_norm: bool


def kind_of(block: Block) -> BlockKind:
    return BlockKind(len(block.proj.weight), block.heads, block.window[:2] if block.window else None, block.post_norm)


def _copy(tensor: Tensor | None, *shape: int) -> Tensor | None:
    return None if tensor is None else checked(tensor.detach().clone(), *shape)


def _copy_norm(norm: Norm | None, width: int) -> structs.Struct | None:
    return norm and norm_struct(Norm(norm.weight.detach().clone(), norm.bias.detach().clone(), norm.eps), width)
