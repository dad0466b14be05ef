"""transformers' names for our config fields and our tensors."""

from dataclasses import replace

import torch

from swinkit._log import log
from swinkit.models import ViTConfig
from swinkit.weights.checkpoint import State
from swinkit.weights.formats import base
from swinkit.weights.state_dicts.dinov2 import Dinov2Layout
from swinkit.weights.state_dicts.layout import Layout, same
from swinkit.weights.state_dicts.resnet import ResNetLayout
from swinkit.weights.state_dicts.source import Renamed
from swinkit.weights.state_dicts.swin import SwinLayout, merging_rules
from swinkit.weights.state_dicts.upernet import UperNetLayout
from swinkit.weights.state_dicts.vit import ViTLayout

MODEL_TYPES = ("swin", "swinv2", "vit", "deit", "dinov2", "dinov2_with_registers", "resnet")
# transformers' name for each of our config fields.
SWIN_FIELDS = {"width": "embed_dim", "depths": "depths", "heads": "num_heads", "qkv_bias": "qkv_bias"}
VIT_FIELDS = {
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
    "qkv_bias": "qkv_bias",
    "norm_eps": "layer_norm_eps",
}
INTERPOLATIONS = ["nearest", "lanczos", "bilinear", "bicubic"]  # in the order of Pillow's numbers
UPERNET = UperNetLayout(norm="batch_norm", classifier="classifier")


def _split_qkv(state: State) -> State:
    state = dict(state)
    for attn in base.attention_names(state):
        for kind in ("weight", "bias"):
            if f"{attn}.qkv.{kind}" in state:
                thirds = state.pop(f"{attn}.qkv.{kind}").chunk(3)
                state |= {f"{attn}.{part}.{kind}": third for part, third in zip("qkv", thirds, strict=True)}
        if f"{attn}.q_bias" in state:  # Swin V2 has no key bias
            state |= {f"{attn}.{part}.bias": state.pop(f"{attn}.{part}_bias") for part in "qv"}
    return state


def _join_qkv(state: State) -> State:
    state = dict(state)
    for attn in base.attention_names(state):
        if f"{attn}.logit_scale" in state and f"{attn}.q.bias" in state:
            state |= {f"{attn}.{part}_bias": state.pop(f"{attn}.{part}.bias") for part in "qv"}
        for kind in ("weight", "bias"):
            if f"{attn}.q.{kind}" in state:
                state[f"{attn}.qkv.{kind}"] = torch.cat([state.pop(f"{attn}.{part}.{kind}") for part in "qkv"])
    return state


class _ViTLayout(ViTLayout):
    def infer_config(self, renamed: Renamed) -> ViTConfig:
        """DeiTForImageClassification has both tokens but one head. Twice that head and zero have the same mean."""
        config, state = super().infer_config(renamed), renamed.state
        if config.distilled and renamed.original_keys.get("head.weight", "").split(".")[-2:-1] == ["classifier"]:
            for key in [key for key in state if key.startswith("head.")]:
                state |= {key: 2 * state[key], key.replace("head", "head_dist"): torch.zeros_like(state[key])}
            name = renamed.source.name
            log.warning(f"{name} has no distillation head. Added one of zeros and doubled the other, to equal effect.")
        return config


def layout_of(model_type: str, has_head: bool) -> Layout:
    """A model with a head keeps the rest under its type's name."""
    root = f"{model_type}." if has_head else ""
    if model_type == "resnet":
        return _resnet_layout(root)
    layout = _transformer_layout(model_type, root)
    return _with_dinov2_names(layout, root) if model_type.startswith("dinov2") else layout


def _resnet_layout(root: str) -> Layout:
    block_rules = {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}
    for n in range(3):
        block_rules |= {f"conv{n + 1}": f"layer.{n}.convolution", f"bn{n + 1}": f"layer.{n}.normalization"}
    stem = f"{root}embedder.embedder"
    return ResNetLayout(
        library="transformers",
        stem=stem,
        rules={
            "stem.conv": f"{stem}.convolution",
            "stem.norm": f"{stem}.normalization",
            "head": "classifier.1|classifier",
        },
        block=f"{root}encoder.stages.{{s}}.layers.{{b}}",
        block_rules=block_rules,
    )


def _with_dinov2_names(vit: Layout, root: str) -> Layout:
    rules = vit.rules | {name: f"{root}embeddings.{name}" for name in ("mask_token", "register_tokens")}
    block_rules = vit.block_rules | same("norm1", "norm2", "mlp.fc1", "mlp.fc2")
    block_rules |= {"attn.layer_scale": "layer_scale1.lambda1", "mlp.layer_scale": "layer_scale2.lambda1"}
    return Dinov2Layout(**vars(replace(vit, rules=rules, block_rules=block_rules, implied_fields={})))


def _transformer_layout(model_type: str, root: str) -> Layout:
    """Second spellings are those of version 5's modules."""
    is_swin = model_type.startswith("swin")
    attention = "attention.self" if is_swin else "attention.attention"
    rules = {
        "patch_embed.proj": f"{root}embeddings.patch_embeddings.projection",
        "patch_embed.norm": f"{root}embeddings.norm",
        "cls_token": f"{root}embeddings.cls_token",
        "dist_token": f"{root}embeddings.distillation_token",
        "pos_embed": f"{root}embeddings.position_embeddings",
        "norm": f"{root}layernorm|{model_type}.layernorm",  # a saved SwinBackbone has the type's name only here
        "head": "cls_classifier|classifier" if model_type == "deit" else "classifier",
        "head_dist": "distillation_classifier",
        "output_norms.{s}": "hidden_states_norms.stage{after}",
        **merging_rules(f"{root}encoder.layers.{{before}}.downsample"),
    }
    block_rules = {
        "norm1": "layernorm_before",
        "attn.q": f"{attention}.query|attention.q_proj",
        "attn.k": f"{attention}.key|attention.k_proj",
        "attn.v": f"{attention}.value|attention.v_proj",
        "attn.proj": "attention.output.dense|attention.o_proj",
        "attn.relative_position_bias_table": f"{attention}.relative_position_bias_table"
        "|attention.relative_position_bias.relative_position_bias_table",
        "attn.relative_position_index": f"{attention}.relative_position_index",
        "attn.relative_coords_table": f"{attention}.relative_coords_table",
        "attn.logit_scale": f"{attention}.logit_scale",
        "attn.cpb_mlp.0": f"{attention}.continuous_position_bias_mlp.0",
        "attn.cpb_mlp.2": f"{attention}.continuous_position_bias_mlp.2",
        "norm2": "layernorm_after",
        "mlp.fc1": "intermediate.dense|mlp.fc1",
        "mlp.fc2": "output.dense|mlp.fc2",
    }
    return (SwinLayout if is_swin else _ViTLayout)(
        library="transformers",
        stem=f"{root}embeddings",
        rules=rules,
        block=f"{root}encoder.layers.{{s}}.blocks.{{b}}"
        if is_swin
        else f"{root}encoder.layer.{{b}}|{root}layers.{{b}}",
        block_rules=block_rules,
        implied_fields={"patch_norm": True} if is_swin else {"norm_eps": 1e-12, "antialias": False},
        to_ours=_join_qkv,
        to_theirs=_split_qkv,
    )
