"""The layers that Swin and ViT share."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from swinkit import ops
from swinkit._errors import UsageError
from swinkit.models import fusion
from swinkit.models.backbones.transformer import TransformerConfig
from swinkit.models.fusion import Part
from swinkit.models.packing import Packable, Packer, is_plain
from swinkit.ops.reference import add_branch


class PatchEmbed(Packable):
    """An NCHW image to tokens (B, H, W, C), after zero padding to whole patches."""

    def __init__(self, config: TransformerConfig, norm: bool) -> None:
        super().__init__()
        self.patch_size = config.patch_size
        self.proj = nn.Conv2d(config.in_channels, config.width, config.patch_size, config.patch_size)
        self.norm = nn.LayerNorm(config.width, config.norm_eps) if norm else None

    def forward(self, x: Tensor) -> Tensor:
        check_images(x)
        size = self.patch_size
        x = pad_to_multiple(x, size, channels_last=False)
        steps = fusion.fused_steps(self, x, (Part("proj", nn.Conv2d), Part("norm", nn.LayerNorm)))
        if steps and self.norm and self._is_patchwise(x):
            patches = x.unflatten(3, (-1, size)).unflatten(2, (-1, size)).permute(0, 2, 4, 1, 3, 5).flatten(3)
            proj = ops.Linear(self.proj.weight.flatten(1), self.proj.bias)
            return steps.norm_linear(patches, fusion.norm(self.norm), proj, True)
        tokens = self._project(x).permute(0, 2, 3, 1)
        if steps and self.norm:
            tokens = tokens.to(self.norm.weight.dtype)  # a CPU's autocast would leave all the residual sums in bf16
        return self.norm(tokens) if self.norm else tokens

    def packed(self, packer: Packer) -> nn.Module | None:
        parts = (Part("proj", nn.Conv2d), *([Part("norm", nn.LayerNorm)] if self.norm else []))
        if not is_plain(self, PatchEmbed, parts):
            return None
        return packer.patch_embedding(self.proj, self.patch_size, fusion.norm(self.norm) if self.norm else None)

    def _project(self, x: Tensor) -> Tensor:
        return self.proj(x)

    def _is_patchwise(self, x: Tensor) -> bool:
        """Whether `proj`, which people often replace, is still one linear map of each patch of this input."""
        proj, patch = self.proj, (self.patch_size, self.patch_size)
        geometry = (proj.weight.shape[1:], proj.stride, proj.padding, proj.dilation)
        return geometry == ((x.shape[1], *patch), patch, (0, 0), (1, 1))


class PooledPatchEmbed(PatchEmbed):
    """A 3 x 3 convolution and max pooling, much as in Hassani et al. 2021. It learns from fewer images."""

    def __init__(self, config: TransformerConfig, norm: bool) -> None:
        super().__init__(config, norm)
        self.proj = nn.Conv2d(config.in_channels, config.width, 3, padding=1)
        if not self.proj.weight.is_meta:  # arithmetic on the meta device imports torch's compiler, which is slow
            filters = self.proj.weight.detach().normal_(std=0.5)
            filters -= 0.9 * filters.mean((2, 3), keepdim=True)  # nearly zero-mean, so edges outweigh flat colour

    def _project(self, x: Tensor) -> Tensor:
        size = self.patch_size
        return F.max_pool2d(self.proj(x.contiguous(memory_format=torch.channels_last)), 2 * size - 1, size, size - 1)


class Mlp(nn.Module):
    def __init__(self, width: int, config: TransformerConfig) -> None:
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

    def __init__(self, attn: Attention, width: int, config: TransformerConfig, post_norm: bool = False) -> None:
        super().__init__()
        self.drop_path, self.dropout, self.post_norm = 0.0, config.dropout, post_norm
        self.norm1 = nn.LayerNorm(width, config.norm_eps)
        self.attn = attn
        self.norm2 = nn.LayerNorm(width, config.norm_eps)
        self.mlp = Mlp(width, config)
        self.parts: fusion.Parts = (
            Part("norm1", nn.LayerNorm),
            Part("attn", type(attn), (Part("qkv", nn.Linear), Part("proj", nn.Linear))),
            Part("norm2", nn.LayerNorm),
            Part("mlp", Mlp, (Part("fc1", nn.Linear), Part("fc2", nn.Linear))),
        )

    def forward(self, x: Tensor, drop_path: tuple[Tensor | None, Tensor | None] | None = None) -> Tensor:
        keep1, keep2 = drop_path or self.draw_drop_path(x)
        if not (self.training and self.dropout) and (steps := fusion.fused_steps(self, x, self.parts)):
            return steps.block(x, self._unscaled_operands(keep1, keep2), self.layer_scales())
        for layer, norm, keep in ((self.attn, self.norm1, keep1), (self.mlp, self.norm2, keep2)):
            branch = F.dropout(layer(x if self.post_norm else norm(x)), self.dropout, self.training)
            x = add_branch(x, norm(branch) if self.post_norm else branch, keep)
        return x

    def draw_drop_path(self, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return self._keep(x), self._keep(x)

    def _keep(self, x: Tensor) -> Tensor | None:
        """Drop path: for each image, 0 if the branch is dropped, else the factor that keeps its expected value."""
        if not (self.training and self.drop_path):
            return None
        return x.new_empty(x.shape[0]).bernoulli_(1 - self.drop_path) / (1 - self.drop_path)

    def layer_scales(self) -> ops.LayerScales | None:
        """Those that `attn` and `mlp` apply to their results, if they do."""
        return None

    def operands(self) -> ops.Block:
        """The block in eval mode."""
        return self._unscaled_operands(None, None).scaled(self.layer_scales())

    def _unscaled_operands(self, keep1: Tensor | None, keep2: Tensor | None) -> ops.Block:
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

    def operands_to_pack(self) -> ops.Block | None:
        """For `optimize`. None leaves the block as it is, which a subclass needs unless it says otherwise."""
        return self.operands() if is_plain(self, Block, self.parts) else None


def check_images(x: Tensor) -> None:
    if x.ndim != 4 or not x.is_floating_point():
        found = f"{x.dtype} {tuple(x.shape)}"
        raise UsageError(f"The model takes a float tensor (batch, channels, height, width), not {found}.")


def pad_to_multiple(x: Tensor, multiple: int, channels_last: bool = True) -> Tensor:
    """Pad with zeros at the right and bottom."""
    height, width = x.shape[1:3] if channels_last else x.shape[2:]
    # Not `-width % multiple`: with symbolic sizes, torch cannot then see that the result is a multiple.
    right, below = ((side + multiple - 1) // multiple * multiple - side for side in (width, height))
    padding = (0, right, 0, below)
    if not torch.compiler.is_compiling() and not any(padding):
        return x
    return F.pad(x, (0, 0, *padding) if channels_last else padding)


def run_blocks(blocks: Iterable[nn.Module], x: Tensor, checkpointing: bool) -> Tensor:
    for block in blocks:
        x = _checkpointed(block, x) if checkpointing and torch.is_grad_enabled() else block(x)
    return x


def _checkpointed(block: nn.Module, x: Tensor) -> Tensor:
    """On Apple GPUs torch does not rewind the generator to recompute, so nothing random may be drawn inside."""
    if not isinstance(block, Block):  # its user has wrapped or replaced it
        return checkpoint(block, x, use_reentrant=False)
    if block.training and block.dropout and x.device.type == "mps":
        return block(x)
    return checkpoint(block, x, block.draw_drop_path(x), use_reentrant=False)
