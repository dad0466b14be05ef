"""ViT's and DeiT's state dicts: the config that the shapes imply."""

from dataclasses import replace
from typing import Any

from swinkit._errors import UsageError
from swinkit._validation import from_fields, to_tuple
from swinkit.models import Preprocessing, ViTConfig
from swinkit.weights.state_dicts.layout import Layout
from swinkit.weights.state_dicts.source import Renamed


class ViTLayout(Layout):
    our_block = "blocks.{b}"

    def infer_config(self, renamed: Renamed) -> ViTConfig:
        return from_fields(ViTConfig, self.vit_fields(renamed))

    def vit_fields(self, renamed: Renamed) -> dict[str, Any]:
        fields = renamed.transformer_fields("")
        fields["depth"] = renamed.count(r"blocks\.(\d+)\.")
        fields["distilled"] = any(key.startswith(("dist_token", "head_dist.")) for key in renamed.state)
        fields |= self.implied_fields | renamed.source.metadata.fields
        if "heads" not in fields:
            fields["heads"] = _heads(renamed, fields["width"])
        if "image_size" not in fields:
            fields["image_size"] = renamed.size_from_positions(fields["patch_size"], prefix=1 + fields["distilled"])
        return fields

    def usual_preprocessing(self, config: ViTConfig, name: str) -> Preprocessing:
        """ViT has a mean and std of 0.5, and DeiT has ImageNet's. Only its name shows that a plain DeiT is one."""
        usual = super().usual_preprocessing(config, name)
        return usual if config.distilled or "deit" in name.lower() else replace(usual, mean=(0.5,) * 3, std=(0.5,) * 3)


def _heads(renamed: Renamed, width: int) -> int:
    """No tensor shows them. In most published models a head is 64 wide."""
    if (given := renamed.source.overrides.heads) is not None:
        return to_tuple("heads", given, 1)[0]
    if width % 64:
        raise UsageError(f"{renamed.source.name} does not say how many attention heads it has. Give `heads`.")
    heads = min(width // 64, 16)
    renamed.assumptions.append(f"{heads} attention heads (heads)")
    return heads
