"""The layers that Swin and ViT share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinkit import ops
from swinkit._errors import UsageError
from swinkit.models import fusion
from swinkit.models.config import Config
from swinkit.models.fusion import Part
from swinkit.ops.reference import add_branch
from swinkit.ops.selection import is_exporting


class PatchEmbed(nn.Module):
    """An NCHW image to tokens (B, H, W, C), after zero padding to whole patches."""

    def __init__(self, config: Config, norm: bool) -> None:
        super().__init__()
        self.patch_size = config.patch_size
        self.proj = nn.Conv2d(config.in_channels, config.width, config.patch_size, config.patch_size)
        self.norm = nn.LayerNorm(config.width, config.norm_eps) if norm else None

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or not x.is_floating_point():
            raise UsageError(f"The model takes a float tensor (batch, channels, height, width), not {_describe(x)}.")
        size = self.patch_size
        x = pad_to_multiple(x, size, channels_last=False)
        steps = fusion.fused_steps(self, x, (Part("proj", nn.Conv2d), Part("norm", nn.LayerNorm)))
        if steps and self.norm and self._is_patchwise(x):
            patches = x.unflatten(3, (-1, size)).unflatten(2, (-1, size)).permute(0, 2, 4, 1, 3, 5).flatten(3)
            proj = ops.Linear(self.proj.weight.flatten(1), self.proj.bias)
            return steps.norm_linear(patches, fusion.norm(self.norm), proj, True)
        x = self._project(x).permute(0, 2, 3, 1)
        return self.norm(x) if self.norm else x

    def _project(self, x: Tensor) -> Tensor:
        return self.proj(x)

    def _is_patchwise(self, x: Tensor) -> bool:
        """Whether `proj`, which people often replace, is still one linear map of each patch of this input."""
        proj, patch = self.proj, (self.patch_size, self.patch_size)
        geometry = (proj.weight.shape[1:], proj.stride, proj.padding, proj.dilation)
        return geometry == ((x.shape[1], *patch), patch, (0, 0), (1, 1))


class PooledPatchEmbed(PatchEmbed):
    """Small filters at every pixel, max-pooled, much as in Hassani et al. 2021. Few images suffice to train it."""

    def __init__(self, config: Config, norm: bool) -> None:
        super().__init__(config, norm)
        self.proj = nn.Conv2d(config.in_channels, config.width, 3, padding=1)
        if not self.proj.weight.is_meta:  # where arithmetic would import the compiler, to no end
            filters = self.proj.weight.detach().normal_(std=0.5)
            filters -= 0.9 * filters.mean((2, 3), keepdim=True)  # edge detectors, or flat colour would drown all else

    def _project(self, x: Tensor) -> Tensor:
        size = self.patch_size
        return F.max_pool2d(self.proj(x.contiguous(memory_format=torch.channels_last)), 2 * size - 1, size, size - 1)


class Mlp(nn.Module):
    def __init__(self, width: int, config: Config) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.fc1 = nn.Linear(width, int(width * config.mlp_ratio))
        self.fc2 = nn.Linear(int(width * config.mlp_ratio), width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.dropout(F.gelu(self.fc1(x)), self.dropout, self.training))


class Attention(nn.Module):
    """ViT's global attention over (B, N, C)."""

    def __init__(self, width: int, heads: int, qkv_bias: bool) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, qkv_bias)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(ops.reference.global_attention(self.qkv(x), self.heads))

    def operands(self) -> tuple[ops.Linear, ops.Window | None, Tensor | None, Tensor | None]:
        """For the fused block: the qkv projection, the window, the bias table and V2's scale."""
        return fusion.linear(self.qkv), None, None, None


class Block(nn.Module):
    """Attention, then an MLP, each on a residual branch with a norm before it or, in V2, after it."""

    def __init__(self, attn: Attention, width: int, config: Config, drop_path: float, post_norm: bool = False) -> None:
        super().__init__()
        self.drop_path, self.dropout, self.post_norm = drop_path, config.dropout, post_norm
        self.norm1 = nn.LayerNorm(width, config.norm_eps)
        self.attn = attn
        self.norm2 = nn.LayerNorm(width, config.norm_eps)
        self.mlp = Mlp(width, config)
        self._parts = (
            Part("norm1", nn.LayerNorm),
            Part("attn", type(attn), (Part("qkv", nn.Linear), Part("proj", nn.Linear))),
            Part("norm2", nn.LayerNorm),
            Part("mlp", Mlp, (Part("fc1", nn.Linear), Part("fc2", nn.Linear))),
        )

    def forward(self, x: Tensor) -> Tensor:
        keep1, keep2 = self._keep(x), self._keep(x)
        if not (self.training and self.dropout) and (steps := fusion.fused_steps(self, x, self._parts)):
            return steps.block(x, self.operands(keep1, keep2))
        for layer, norm, keep in ((self.attn, self.norm1, keep1), (self.mlp, self.norm2, keep2)):
            branch = F.dropout(layer(x if self.post_norm else norm(x)), self.dropout, self.training)
            x = add_branch(x, norm(branch) if self.post_norm else branch, keep)
        return x

    def _keep(self, x: Tensor) -> Tensor | None:
        """Drop path: for each image, 0 or the factor that keeps the branch's mean."""
        if not (self.training and self.drop_path):
            return None
        return x.new_empty(x.shape[0]).bernoulli_(1 - self.drop_path) / (1 - self.drop_path)

    def operands(self, keep1: Tensor | None = None, keep2: Tensor | None = None) -> ops.Block:
        qkv, window, table, scale = self.attn.operands()
        return ops.Block(
            norm1=fusion.norm(self.norm1),
            qkv=qkv,
            proj=fusion.linear(self.attn.proj),
            norm2=fusion.norm(self.norm2),
            fc1=fusion.linear(self.mlp.fc1),
            fc2=fusion.linear(self.mlp.fc2),
            heads=self.attn.heads,
            window=window,
            table=table,
            scale=scale,
            post_norm=self.post_norm,
            keep1=keep1,
            keep2=keep2,
        )


def pad_to_multiple(x: Tensor, multiple: int, channels_last: bool = True) -> Tensor:
    """Zeros to the right and below."""
    height, width = x.shape[1:3] if channels_last else x.shape[2:]
    # Not `-width % multiple`: with symbolic sizes, torch cannot then see that the result is a multiple.
    right, below = ((side + multiple - 1) // multiple * multiple - side for side in (width, height))
    padding = (0, right, 0, below)
    if not torch.compiler.is_compiling() and not any(padding):
        return x
    return F.pad(x, (0, 0, *padding) if channels_last else padding)


def resize_grid(grid: Tensor, size: tuple[int, int], antialias: bool = False) -> Tensor:
    """Positions or biases (H, W, C), resized bicubically."""
    if not is_exporting() and grid.shape[:2] == size:
        return grid
    # As two products, because interpolate's own backward pass neither compiles with antialiasing nor repeats on CUDA.
    exact = torch.promote_types(grid.dtype, torch.float32)
    weights = _cubic_weights if is_exporting() else _interpolated_weights
    down, across = (
        weights(torch.eye(old, dtype=exact, device=grid.device), new, antialias)
        for old, new in zip(grid.shape[:2], size, strict=True)
    )
    return (across @ (down @ grid.flatten(1).to(exact)).unflatten(1, grid.shape[1:])).to(grid.dtype)


def _interpolated_weights(eye: Tensor, new: int, antialias: bool) -> Tensor:
    """(new, old): how much of each old cell goes into each new one."""
    return F.interpolate(eye[None, None], (new, len(eye)), mode="bicubic", antialias=antialias)[0, 0]


def _cubic_weights(eye: Tensor, new: int, antialias: bool) -> Tensor:
    """The same from Keys' kernel, since ONNX runtimes disagree about bicubic resizing, and some cannot antialias."""
    old, a, beyond = len(eye), -0.5 if antialias else -0.75, 0 if antialias else 2
    cells, step = torch.arange(-beyond, old + beyond, device=eye.device), old / eye.new_full((), new)
    x = ((torch.arange(new, device=eye.device)[:, None] + 0.5) * step - 0.5 - cells).abs()
    x = (x / step.clamp(min=1) if antialias else x).clamp(max=2)
    weights = torch.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a)
    return weights / weights.sum(1, keepdim=True) @ eye[cells.clamp(0, old - 1)]  # the edge repeats beyond itself


def _describe(x: Tensor) -> str:
    return f"{x.dtype} {tuple(x.shape)}"
