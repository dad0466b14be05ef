"""DINOv2's state dicts: the config that the shapes imply."""

from typing import Any

import torch

from swinkit._validation import from_fields
from swinkit.models import Dinov2Config, Preprocessing
from swinkit.weights.presets import DINOV2_PREPROCESSING
from swinkit.weights.state_dicts.layout import BLOCK, same
from swinkit.weights.state_dicts.source import Renamed, vote
from swinkit.weights.state_dicts.vit import ViTLayout

# The names that the authors and timm share.
DINOV2_RULES = same("patch_embed.proj", "cls_token", "pos_embed", "norm", "head")
DINOV2_BLOCK = BLOCK | {"attn.layer_scale": "ls1.gamma", "mlp.layer_scale": "ls2.gamma"}


class Dinov2Layout(ViTLayout):
    marker = ".layer_scale"
    buffers = ("mask_token",)  # only pretraining uses it

    def infer_config(self, renamed: Renamed) -> Dinov2Config:
        state = renamed.state
        registers = vote(state, "register_tokens", lambda tokens: tokens.shape[1] if tokens.ndim == 3 else None) or 0
        # The authors and transformers antialias only in the models with registers.
        fields = {"antialias": registers > 0} | self.vit_fields(renamed) | {"registers": registers}
        head = state.get("head.weight", torch.empty(0))
        if head.shape[1:] == (2 * fields["width"],):
            if head[:, fields["width"] :].any():
                fields["pooling"] = "token_and_mean"
            else:  # as `convert` writes a head that reads only the class token
                state["head.weight"] = head[:, : fields["width"]]
        return from_fields(Dinov2Config, fields)

    def usual_preprocessing(self, config: Any, name: str) -> Preprocessing:
        is_pretraining_size = config.image_size == Dinov2Config.image_size
        return DINOV2_PREPROCESSING if is_pretraining_size else super(ViTLayout, self).usual_preprocessing(config, name)
