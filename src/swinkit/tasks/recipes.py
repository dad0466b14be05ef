"""What the tasks' default recipes have in common."""

from swinkit.models import Network, backbone_of
from swinkit.tasks.options import FlatOptions


def freezable_stages(options: FlatOptions, model: Network) -> int:
    """The number of stages, if the backbone is pretrained and needs no adapting to these images. Otherwise 0."""
    is_8_bit_colour = model.config.in_channels == 3 and not model.preprocessing.ranges
    if not is_8_bit_colour or options.scratch or options.window or options.tune != "all":
        return 0
    return len(backbone_of(model).stage_blocks())
