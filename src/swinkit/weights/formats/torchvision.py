"""torchvision's Swin V1, Swin V2, ViT and ResNet. A checkpoint is a bare state dict."""

from dataclasses import replace
from typing import Any

import torch

from swinkit.models import Preprocessing, ResNetConfig, SwinConfig, ViTConfig
from swinkit.models.backbones.transformer import TransformerConfig
from swinkit.weights.checkpoint import Checkpoint, State
from swinkit.weights.formats import base
from swinkit.weights.formats.base import Code, Converted, Format
from swinkit.weights.presets import paper_preprocessing
from swinkit.weights.state_dicts.layout import refuse, require_fields
from swinkit.weights.state_dicts.resnet import RESNET_BLOCK, ResNetLayout
from swinkit.weights.state_dicts.swin import SWIN_BLOCK, SWIN_RULES, SwinLayout, derived_buffers, merging_rules
from swinkit.weights.state_dicts.vit import ViTLayout


def _join_v2_biases(state: State) -> State:
    """torchvision's V2 stores one qkv bias, and zeroes the key's third of it at each call."""
    state = dict(state)
    for attn in base.attention_names(state):
        if f"{attn}.q_bias" in state:
            q, v = state.pop(f"{attn}.q_bias"), state.pop(f"{attn}.v_bias")
            bias = state[f"{attn}.qkv.bias"] = torch.zeros(3 * len(q), dtype=q.dtype, device=q.device)
            if not q.is_meta:
                bias[: len(q)], bias[-len(v) :] = q, v
    return state


def _split_v2_biases(state: State) -> State:
    state = dict(state)
    for attn in base.attention_names(state):
        if f"{attn}.logit_scale" in state and f"{attn}.qkv.bias" in state:
            state[f"{attn}.q_bias"], _, state[f"{attn}.v_bias"] = state.pop(f"{attn}.qkv.bias").chunk(3)
    return state


_SWIN = SwinLayout(
    library="torchvision",
    stem="features.0",
    rules=SWIN_RULES
    | {"patch_embed.proj": "features.0.0", "patch_embed.norm": "features.0.2"}
    | merging_rules("features.{even}"),
    block="features.{odd}.{b}",
    block_rules=SWIN_BLOCK | {"mlp.fc1": "mlp.0", "mlp.fc2": "mlp.3"},
    implied_fields={"patch_norm": True},
    to_ours=_split_v2_biases,
    to_theirs=_join_v2_biases,
)


class _ViTLayout(ViTLayout):
    def usual_preprocessing(self, config: ViTConfig, name: str) -> Preprocessing:
        return replace(paper_preprocessing(config.image_size), interpolation="bilinear")


_VIT = _ViTLayout(
    library="torchvision",
    stem="conv_proj",
    rules={
        "patch_embed.proj": "conv_proj",
        "cls_token": "class_token",
        "pos_embed": "encoder.pos_embedding",
        "norm": "encoder.ln",
        "head": "heads.head|heads",
    },
    block="encoder.layers.encoder_layer_{b}",
    block_rules={
        "norm1": "ln_1",
        "attn.qkv.weight": "self_attention.in_proj_weight",
        "attn.qkv.bias": "self_attention.in_proj_bias",
        "attn.proj": "self_attention.out_proj",
        "norm2": "ln_2",
        "mlp.fc1": "mlp.0|mlp.linear_1",  # the second is in its published files
        "mlp.fc2": "mlp.3|mlp.linear_2",
    },
)


class _ResNetLayout(ResNetLayout):
    def usual_preprocessing(self, config: ResNetConfig, name: str) -> Preprocessing:
        return replace(paper_preprocessing(config.image_size), interpolation="bilinear")


RESNET = _ResNetLayout(  # timm and OpenMMLab have the same names
    library="torchvision",
    stem="layer1",
    rules={"stem.conv": "conv1", "stem.norm": "bn1", "head": "fc"},
    block="layer{after}.{b}",
    block_rules=RESNET_BLOCK,
)


def _shared_arguments(config: TransformerConfig) -> dict[str, Any]:
    require_fields(config, in_channels=3, qkv_bias=True)
    base.require_multiple(config, config.patch_size)
    if not config.num_classes:
        refuse("always has a head. Add one with num_classes")
    return {"num_classes": config.num_classes, **base.norm_layer_argument(config)}


def _write_swin(checkpoint: Checkpoint, config: SwinConfig) -> Converted:
    arguments = _shared_arguments(config)
    require_fields(config, position="relative", patch_norm=True, patch_pool=False)
    require_fields(config, shift=True, keep_shift=False, output_norms=())
    if len(set(config.window)) > 1 or (config.pretrained_window or config.window) != config.window:
        pretrained = f", pretrained with {config.pretrained_window}" if config.pretrained_window else ""
        refuse(f"has one window for all stages and no pretraining window, and these are {config.window}{pretrained}")
    arguments |= {"patch_size": [config.patch_size] * 2, "embed_dim": config.width, "depths": list(config.depths)}
    arguments |= {"num_heads": list(config.heads), "window_size": [config.window[0]] * 2, "mlp_ratio": config.mlp_ratio}
    if config.version == 2:
        arguments |= {"block": Code("SwinTransformerBlockV2"), "downsample_layer": Code("PatchMergingV2")}
    buffers = derived_buffers(config, masks=False)
    buffers |= {key: index.flatten() for key, index in buffers.items() if key.endswith("relative_position_index")}
    return Converted(_SWIN.write(checkpoint, buffers), "torchvision.models.swin_transformer.SwinTransformer", arguments)


def _write_vit(checkpoint: Checkpoint, config: ViTConfig) -> Converted:
    arguments = _shared_arguments(config)
    require_fields(config, position="absolute", distilled=False)
    if config.image_size[0] != config.image_size[1]:
        refuse(f"takes square images, not {config.image_size}")
    arguments |= {"image_size": config.image_size[0], "patch_size": config.patch_size, "num_layers": config.depth}
    arguments |= {
        "num_heads": config.heads,
        "hidden_dim": config.width,
        "mlp_dim": int(config.width * config.mlp_ratio),
    }
    return Converted(_VIT.write(checkpoint), "torchvision.models.VisionTransformer", arguments)


def require_usual_resnet(config: ResNetConfig) -> None:
    require_fields(config, width=64)
    if len(config.depths) != 4:
        refuse(f"has four stages, not {len(config.depths)}")


def _write_resnet(checkpoint: Checkpoint, config: ResNetConfig) -> Converted:
    require_usual_resnet(config)
    require_fields(config, in_channels=3)
    if not config.num_classes:
        refuse("always has a head. Add one with num_classes")
    arguments = {"block": Code("Bottleneck"), "layers": list(config.depths), "num_classes": config.num_classes}
    return Converted(RESNET.write(checkpoint), "torchvision.models.resnet.ResNet", arguments)


FORMAT = Format(
    layouts=[_SWIN, _VIT, RESNET], writers={"swin": _write_swin, "vit": _write_vit, "resnet": _write_resnet}
)
