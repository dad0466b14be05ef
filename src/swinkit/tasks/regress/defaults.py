"""A regressor's default training options."""

from swinkit.models import Backbone
from swinkit.tasks.classify.defaults import default_batch_size, default_epochs, frozen_stages
from swinkit.tasks.options import FlatOptions
from swinkit.tasks.recipes import freezable_stages


def regressor_defaults(options: FlatOptions, model: Backbone, images: int, on_cpu: bool) -> FlatOptions:
    """No crop and no RandAugment, since those change counts, sizes and shades."""
    size = model.preprocessing.size
    stages = freezable_stages(options, model) if on_cpu and options.augment in ("photo", "none") else 0
    return options.with_defaults(
        size=size,
        epochs=default_epochs(images, options.scratch, on_cpu),
        batch_size=default_batch_size(images, max(size), on_cpu),
        freeze=frozen_stages(stages, images),
    )
