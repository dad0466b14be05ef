"""What each library calls our tensors. One table a layout serves both reading and writing.

A rule maps one of our modules or tensors to theirs. `|` separates spellings: all are read, and the first is written.
In a rule, {s} is our stage and {b} a block of it; `_NUMBERS` has the other ways of counting stages.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from swinkit.weights.checkpoint import Unusable
from swinkit.weights.values import MAX_BLOCKS, MAX_STAGES


@dataclass(frozen=True)
class Layout:
    name: str
    family: str  # "swin" or "vit"
    rules: dict[str, str]
    block: str  # their name for a block
    parts: dict[str, str]  # rules within a block

    def pairs(self, depths: Sequence[int]) -> Iterator[tuple[str, str]]:
        """Our name and theirs, for everything that a model with so many blocks in each stage may have."""
        block = "stages.{s}.blocks.{b}" if self.family == "swin" else "blocks.{b}"
        for s, depth in enumerate(depths):
            numbers = {"s": s, **{name: times * s + plus for name, (times, plus) in _NUMBERS.items()}}
            for ours, spellings in self.rules.items():
                if s or ".downsample" not in ours:
                    yield from ((ours.format(**numbers), theirs) for theirs in spellings.format(**numbers).split("|"))
            for b in range(depth):
                our_block = block.format(b=b, **numbers)
                for their_block in self.block.format(b=b, **numbers).split("|"):
                    for ours, spellings in self.parts.items():
                        yield from ((f"{our_block}.{ours}", f"{their_block}.{name}") for name in spellings.split("|"))

    def writing(self, depths: Sequence[int]) -> dict[str, str]:
        return dict(reversed(list(self.pairs(depths))))


_NUMBERS = {"before": (1, -1), "after": (1, 1), "even": (2, 0), "odd": (2, 1)}


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


# The authors' and torchvision's files store these, though the config decides them.
BUFFERS = ("attn.relative_position_index", "attn.relative_coords_table", "attn_mask")
_ATTENTION = ("attn.qkv", "attn.proj", "attn.relative_position_bias_table", "attn.logit_scale")
_BLOCK = _same("norm1", "norm2", "mlp.fc1", "mlp.fc2", "attn.q_bias", "attn.v_bias", *_ATTENTION, *BUFFERS)
_BLOCK |= _same("attn.cpb_mlp.0", "attn.cpb_mlp.2")
_STEM = _same("patch_embed.proj", "patch_embed.norm", "norm", "head")


def _merging(theirs: str) -> dict[str, str]:
    spellings = theirs.split("|")
    return {f"stages.{{s}}.downsample.{n}": "|".join(f"{t}.{n}" for t in spellings) for n in ("norm", "reduction")}


SWINKIT_SWIN = Layout(
    "swinkit",
    "swin",
    _STEM | _same("pos_embed", "output_norms.{s}") | _merging("stages.{s}.downsample"),
    "stages.{s}.blocks.{b}",
    _BLOCK,
)
TIMM_SWIN = Layout(
    "timm",
    "swin",
    _STEM | {"head": "head.fc"} | _merging("layers.{s}.downsample|layers_{s}.downsample"),
    "layers.{s}.blocks.{b}|layers_{s}.blocks.{b}",  # the second with features_only
    _BLOCK,
)
OFFICIAL_SWIN = Layout(  # also timm before 0.9
    "official",
    "swin",
    _STEM | {"pos_embed": "absolute_pos_embed", "output_norms.{s}": "norm{s}"} | _merging("layers.{before}.downsample"),
    "layers.{s}.blocks.{b}",
    _BLOCK,
)
OPENMMLAB_SWIN = Layout(
    "OpenMMLab",
    "swin",
    OFFICIAL_SWIN.rules | {"patch_embed.proj": "patch_embed.projection"} | _merging("stages.{before}.downsample"),
    "stages.{s}.blocks.{b}",
    _same("norm1", "norm2")
    | {name: name.replace("attn", "attn.w_msa") for name in (*_ATTENTION, BUFFERS[0])}
    | {"mlp.fc1": "ffn.layers.0.0", "mlp.fc2": "ffn.layers.1"},
)
TORCHVISION_SWIN = Layout(
    "torchvision",
    "swin",
    _STEM | {"patch_embed.proj": "features.0.0", "patch_embed.norm": "features.0.2"} | _merging("features.{even}"),
    "features.{odd}.{b}",
    _BLOCK | {"mlp.fc1": "mlp.0", "mlp.fc2": "mlp.3"},
)

TIMM_VIT = Layout(  # also DeiT's authors', and ours
    "timm",
    "vit",
    _same("patch_embed.proj", "cls_token", "dist_token", "pos_embed", "norm", "head", "head_dist"),
    "blocks.{b}",
    _BLOCK,
)
TORCHVISION_VIT = Layout(
    "torchvision",
    "vit",
    {
        "patch_embed.proj": "conv_proj",
        "cls_token": "class_token",
        "pos_embed": "encoder.pos_embedding",
        "norm": "encoder.ln",
        "head": "heads.head|heads",
    },
    "encoder.layers.encoder_layer_{b}",
    {
        "norm1": "ln_1",
        "attn.qkv.weight": "self_attention.in_proj_weight",
        "attn.qkv.bias": "self_attention.in_proj_bias",
        "attn.proj": "self_attention.out_proj",
        "norm2": "ln_2",
        "mlp.fc1": "mlp.0|mlp.linear_1",  # the second in its published files
        "mlp.fc2": "mlp.3|mlp.linear_2",
    },
)


def transformers_layout(model_type: str, base: bool = True) -> Layout:
    """A model with a head keeps the rest under a `base`, its type's name. Second spellings are 5.x's modules'."""
    swin, root = model_type.startswith("swin"), f"{model_type}." if base else ""
    attention = "attention.self" if swin else "attention.attention"
    rules = {
        "patch_embed.proj": f"{root}embeddings.patch_embeddings.projection",
        "patch_embed.norm": f"{root}embeddings.norm",
        "cls_token": f"{root}embeddings.cls_token",
        "dist_token": f"{root}embeddings.distillation_token",
        "pos_embed": f"{root}embeddings.position_embeddings",
        "norm": f"{root}layernorm|{model_type}.layernorm",  # a saved SwinBackbone has a base only here
        "head": "cls_classifier|classifier" if model_type == "deit" else "classifier",
        "head_dist": "distillation_classifier",
        "output_norms.{s}": "hidden_states_norms.stage{after}",
        **_merging(f"{root}encoder.layers.{{before}}.downsample"),
    }
    parts = {
        "norm1": "layernorm_before",
        "attn.q": f"{attention}.query|attention.q_proj",
        "attn.k": f"{attention}.key|attention.k_proj",
        "attn.v": f"{attention}.value|attention.v_proj",
        "attn.proj": "attention.output.dense|attention.o_proj",
        "attn.relative_position_bias_table": f"{attention}.relative_position_bias_table"
        "|attention.relative_position_bias.relative_position_bias_table",
        "attn.logit_scale": f"{attention}.logit_scale",
        "attn.cpb_mlp.0": f"{attention}.continuous_position_bias_mlp.0",
        "attn.cpb_mlp.2": f"{attention}.continuous_position_bias_mlp.2",
        **{name: name.replace("attn", attention) for name in BUFFERS[:2]},
        "norm2": "layernorm_after",
        "mlp.fc1": "intermediate.dense|mlp.fc1",
        "mlp.fc2": "output.dense|mlp.fc2",
    }
    if swin:
        return Layout("transformers", "swin", rules, f"{root}encoder.layers.{{s}}.blocks.{{b}}", parts)
    return Layout("transformers", "vit", rules, f"{root}encoder.layer.{{b}}|{root}layers.{{b}}", parts)


# Where two fit equally well, the first is taken.
_LAYOUTS = [SWINKIT_SWIN, TIMM_SWIN, OFFICIAL_SWIN, OPENMMLAB_SWIN, TORCHVISION_SWIN, TIMM_VIT, TORCHVISION_VIT]
_LAYOUTS += [transformers_layout(kind) for kind in ("swin", "swinv2", "vit", "deit")]
_LAYOUTS += [transformers_layout(kind, base=False) for kind in ("swin", "vit")]


def rename(key: str, names: dict[str, str]) -> str | None:
    """By the rule for the tensor itself, or else for its module."""
    module, _, leaf = key.rpartition(".")
    return names.get(key) or (f"{names[module]}.{leaf}" if module in names else None)


def recognise(keys: list[str]) -> tuple[Layout, str, dict[str, str]]:
    """The layout that explains the most keys, the prefix that they have, and our name for each of them."""
    depth = 1 + max((int(n) for key in keys for n in re.findall(r"(?<=[._])\d{1,3}(?=\.)", key)), default=0)
    stems = (re.match(r"(.*?\.|)(patch_embed\.|conv_proj\.|embeddings\.|features\.0\.)", key) for key in keys)
    prefixes = {stem[1] for stem in stems if stem}
    prefixes |= {re.sub(r"\b(swin|swinv2|vit|deit)\.$", "", prefix) for prefix in prefixes}
    candidates = []
    for layout in _LAYOUTS:
        depths = [min(depth, MAX_BLOCKS)] * (MAX_STAGES if layout.family == "swin" else 1)
        names = {theirs: ours for ours, theirs in layout.pairs(depths)}
        for prefix in sorted(prefixes or {""})[:8]:
            renamed = {key: rename(key[len(prefix) :], names) for key in keys if key.startswith(prefix)}
            candidates.append((layout, prefix, {key: ours for key, ours in renamed.items() if ours}))
    layout, prefix, found = max(candidates, key=lambda c: (len(c[2]), "ema" not in c[1].lower(), -len(c[1])))
    if not any(".attn." in ours for ours in found.values()):
        raise Unusable(
            "its keys are not those of a Swin or ViT from the authors, timm, torchvision, transformers or OpenMMLab. "
            f"The first is {next(iter(keys), None)!r:.80}."
        )
    return layout, prefix, found
