"""What the three tasks' default recipes have in common."""

from swinkit.models import Network, backbone_of
from swinkit.tasks.options import FlatOptions


def freezable_stages(options: FlatOptions, model: Network) -> int:
    """The backbone's stages, or 0 unless its weights are pretrained, unchanged and fit for the images as they are."""
    is_8_bit_colour = model.config.in_channels == 3 and not model.preprocessing.ranges
    if not is_8_bit_colour or options.scratch or options.window or options.tune != "all":
        return 0
    return len(backbone_of(model).stage_blocks())
