"""UperNet's state dicts. transformers took its names from mmseg, and changed two of them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import torch

from swinkit._errors import UsageError
from swinkit._log import log
from swinkit._validation import from_fields
from swinkit.models.heads.upernet import MAX_POOLS, UperNetConfig
from swinkit.models.network import meta_model
from swinkit.weights.checkpoint import BACKBONE, Checkpoint, State, Unusable, check_tensors
from swinkit.weights.presets import ADE20K
from swinkit.weights.state_dicts.layout import HeadLayout, rename
from swinkit.weights.state_dicts.source import Source

_CONV_BLOCKS = {
    "head.pools.{i}": "decode_head.psp_modules.{i}.1",
    "head.fuse_pools": "decode_head.bottleneck",
    "head.laterals.{i}": "decode_head.lateral_convs.{i}",
    "head.levels.{i}": "decode_head.fpn_convs.{i}",
    "head.fuse_levels": "decode_head.fpn_bottleneck",
    "auxiliary_head.block": "auxiliary_head.convs.0",
}
_SIZES = {  # config fields, each the length of a tensor
    "num_classes": "head.classifier.weight",
    "width": "head.fuse_levels.conv.weight",
    "auxiliary_width": "auxiliary_head.block.conv.weight",
}


class UperNetLayout(HeadLayout):
    @classmethod
    def spelled(cls, norm: str, classifier: str) -> Self:
        """From a library's names for a block's batch norm and for a head's last layer."""
        rules = {f"{ours}.conv": f"{theirs}.conv" for ours, theirs in _CONV_BLOCKS.items()}
        rules |= {f"{ours}.norm": f"{theirs}.{norm}" for ours, theirs in _CONV_BLOCKS.items()}
        rules["head.classifier"] = f"decode_head.{classifier}"
        rules["auxiliary_head.classifier"] = f"auxiliary_head.{classifier}"
        return cls({ours.format(i=i): theirs.format(i=i) for i in range(MAX_POOLS) for ours, theirs in rules.items()})

    def read(self, source: Source, read_backbone: Callable[[Source], Checkpoint]) -> Checkpoint:
        prefix = next((key.partition("decode_head.")[0] for key in source.tensors if "decode_head." in key), None)
        if prefix is None:
            raise Unusable("`keep_head` is for a UperNet from mmseg or transformers, and this has no decode_head.")
        source = replace(source, tensors={key.removeprefix(prefix): t for key, t in source.tensors.items()})
        metadata = source.metadata
        try:
            backbone = _with_dense_size(read_backbone(_backbone_source(source)))
            state, unexpected = self._rename_heads(source)
            sizes = {field: len(state[key]) for field, key in _SIZES.items() if key in state and state[key].ndim}
            fields = {"backbone": backbone.config, "num_classes": 1, "auxiliary_width": 0} | sizes
            config = from_fields(UperNetConfig, fields | metadata.head_fields)
        except UsageError as error:
            raise Unusable(f"its config does not fit. {error}") from None
        expected = {key: t for key, t in meta_model(config).state_dict().items() if not key.startswith(BACKBONE)}
        state = {key: torch.tensor(0) for key in expected if key.endswith("num_batches_tracked")} | state
        check_tensors(state, expected, self.their_key, unexpected)
        if not metadata.head_fields:
            pools = config.pool_sizes
            log.warning(f"{source.name}: assumed pools of {pools} and no align_corners, as in the Swin paper.")
        head = Checkpoint(config, state, backbone.preprocessing, metadata.labels, metadata.label_ids)
        return head.with_backbone(backbone)

    def _rename_heads(self, source: Source) -> tuple[State, list[str]]:
        """The tensors of both heads under our keys, and the keys that have no rule."""
        names = {theirs: ours for ours, theirs in self.rules.items()}
        ours = {key: rename(key, names) for key in source.tensors if not key.startswith(BACKBONE)}
        auxiliary = {key: found for key, found in ours.items() if key.startswith("auxiliary_head.")}
        if auxiliary and not (all(auxiliary.values()) and _SIZES["auxiliary_width"] in auxiliary.values()):
            log.warning(f"{source.name}: left its auxiliary head, which is not one block deep. Only training uses it.")
            ours = {key: found for key, found in ours.items() if key not in auxiliary}
        state = {found: source.tensors[key] for key, found in ours.items() if found}
        return state, [key for key, found in ours.items() if not found]


def _backbone_source(source: Source) -> Source:
    tensors = {key: tensor for key, tensor in source.tensors.items() if key.startswith(BACKBONE)}
    if source.metadata.preprocessing:
        return replace(source, tensors=tensors)
    assumed = [f"a short side of {ADE20K.resize} (size)", *source.describe_normalisation(ADE20K)]
    log.warning(f"{source.name}: assumed {', '.join(assumed)}.")
    return replace(source, tensors=tensors, metadata=replace(source.metadata, preprocessing=ADE20K))


def _with_dense_size(backbone: Checkpoint) -> Checkpoint:
    """The backbone at the size of the training crop. Absolute positions keep theirs, and are resized at each call."""
    config = backbone.config.backbone
    if not config.is_hierarchical or config != config.headless():
        raise Unusable("its backbone is not a Swin that hands every stage's normalised map to the head.")
    if "pos_embed" in backbone.state:
        return backbone
    return replace(backbone, config=replace(config, image_size=backbone.preprocessing.size))
