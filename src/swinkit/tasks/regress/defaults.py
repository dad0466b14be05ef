"""A regressor's default training options."""

from swinkit.models import Backbone
from swinkit.tasks.classify.defaults import default_batch_size, default_epochs, frozen_stages
from swinkit.tasks.options import FlatOptions
from swinkit.tasks.recipes import freezable_stages

_HEAD_LR = 1e-4  # it starts already fitted


def regressor_defaults(options: FlatOptions, model: Backbone, images: int, on_cpu: bool) -> FlatOptions:
    """No crop and no RandAugment, since those change counts, sizes and shades."""
    size = model.preprocessing.size
    stages = freezable_stages(options, model) if on_cpu and options.augment in ("photo", "none") else 0
    options = options.with_defaults(
        size=size,
        epochs=default_epochs(images, options.scratch, on_cpu),
        batch_size=default_batch_size(images, max(size), on_cpu),
        freeze=min(frozen_stages(stages, images), stages // 2),  # ImageNet's last stages know little of quantities
        drop_path=0.0,  # it would shift the outputs between training and use
    )
    if options.scratch:
        return options
    if options.tune == "head":
        return options.with_defaults(head_lr=options.lr or _HEAD_LR)
    options = options.with_defaults(lr=3e-5 if options.tune == "all" else None)
    return options.with_defaults(head_lr=max(_HEAD_LR, options.lr or 0))
