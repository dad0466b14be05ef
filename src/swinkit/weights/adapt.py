"""Applies the overrides of `load` to a checkpoint, and warns of each change to its weights."""

from dataclasses import replace
from typing import Any

from torch import nn

from swinkit._errors import UsageError
from swinkit._log import log
from swinkit._validation import to_tuple
from swinkit.data.preprocess import override_preprocessing
from swinkit.models import BackboneConfig, DenseConfig, Network, Preprocessing
from swinkit.models.backbones.base import init_linear
from swinkit.models.network import meta_model
from swinkit.weights import imagenet
from swinkit.weights.checkpoint import Checkpoint
from swinkit.weights.memory import require_memory
from swinkit.weights.overrides import Overrides
from swinkit.weights.transfer_classes import match_22k_to_1k, rows_per_class, transfer_rows


def apply(checkpoint: Checkpoint, overrides: Overrides) -> Checkpoint:
    if isinstance(checkpoint.config, DenseConfig):
        adapted = _apply_to_dense(checkpoint, checkpoint.config, overrides)
    else:
        adapted = _apply_to_backbone(checkpoint, checkpoint.config, overrides)
    # The record of training images is kept even with a new head, since the backbone was trained on them.
    return replace(adapted, image_record=checkpoint.image_record)


def _apply_to_backbone(checkpoint: Checkpoint, old: BackboneConfig, overrides: Overrides) -> Checkpoint:
    state = dict(checkpoint.state)
    config = old.adapt(state, overrides.for_backbone())
    preprocessing = override_preprocessing(checkpoint.preprocessing, size=overrides.size)
    checkpoint = replace(checkpoint, config=config, state=state, preprocessing=preprocessing)
    if overrides.in_channels is not None and overrides.in_channels != config.in_channels:
        checkpoint = _with_channels(checkpoint, overrides.in_channels)
    classes = config.num_classes if overrides.num_classes is None else overrides.num_classes
    if overrides.new_head:
        checkpoint = _with_new_head(checkpoint, classes)
    elif classes != config.num_classes:
        checkpoint = (_cut_22k_head(checkpoint) if classes == 1000 else None) or _with_new_head(checkpoint, classes)
    return replace(
        checkpoint, preprocessing=with_normalisation(checkpoint.preprocessing, overrides.mean, overrides.std)
    )


def with_channels(model: Network, channels: int) -> Network:
    """The model itself if it takes this many input channels, or else an adapted copy."""
    if model.config.in_channels == channels:
        return model
    return apply(replace(Checkpoint.from_model(model), source=model.source), Overrides(in_channels=channels)).to_model()


def with_normalisation(preprocessing: Preprocessing, mean: Any, std: Any) -> Preprocessing:
    """`mean` and `std` are each one number, one per channel, or None to keep the current values."""
    changes: dict[str, Any] = {}
    for name, value in (("mean", mean), ("std", std)):
        if value is not None:
            changes[name] = to_tuple(name, value, len(preprocessing.mean), float)
            if max(changes[name]) > 10:
                raise UsageError(f"{name} is for values from 0 to 1. Divide {value} by 255, or by the data's range.")
    return replace(preprocessing, **changes)


def _apply_to_dense(checkpoint: Checkpoint, old: DenseConfig, overrides: Overrides) -> Checkpoint:
    backbone = apply(checkpoint.backbone(), replace(overrides, num_classes=None, new_head=None))
    if overrides.num_classes == 0:
        log.warning("Left out all but the backbone; the model gives feature maps and embeddings.")
        return replace(backbone, source=checkpoint.source)
    checkpoint = checkpoint.with_backbone(backbone)
    classes = old.num_classes if overrides.num_classes is None else overrides.num_classes
    if classes == old.num_classes and not overrides.new_head:
        return checkpoint
    config = replace(old, backbone=backbone.config.backbone, num_classes=classes)
    require_memory(config)
    fresh = config.build(meta_model(config.backbone)).state_dict()  # a meta backbone, since only the head is used
    log.warning(f"Replaced the layers that score {old.num_classes} classes with untrained ones for {classes}.")
    state = checkpoint.state | {key: fresh[key] for key in rows_per_class(config)}
    return Checkpoint(config, state, checkpoint.preprocessing)


def _with_channels(checkpoint: Checkpoint, channels: int) -> Checkpoint:
    """As in timm: the first layer's filters are summed for one channel, and otherwise repeated and rescaled."""
    config, before = replace(checkpoint.config.backbone, in_channels=channels), checkpoint.config.in_channels
    key, old = f"{config.input_layer}.weight", checkpoint.preprocessing
    weight = checkpoint.state[key].float()
    if channels == 1:
        weight, how = weight.sum(1, keepdim=True), "summed"
        mean, std = [sum(old.mean) / before], [sum(old.std) / before]
    else:
        sources = [channel % before for channel in range(channels)]
        weight, how = weight[:, sources] * (before / channels), "repeated and rescaled"
        mean, std = [old.mean[source] for source in sources], [old.std[source] for source in sources]
    log.warning(f"Adapted the first layer from {before} to {channels} channels: its filters were {how}.")
    preprocessing = replace(old.without_bands_and_ranges(), mean=tuple(mean), std=tuple(std))
    return replace(checkpoint, config=config, state=checkpoint.state | {key: weight}, preprocessing=preprocessing)


def _with_new_head(checkpoint: Checkpoint, classes: int) -> Checkpoint:
    config, before = replace(checkpoint.config.backbone, num_classes=classes), checkpoint.config.num_classes
    state = {key: tensor for key, tensor in checkpoint.state.items() if key.split(".")[0] not in config.head_layers}
    if classes:
        require_memory(config)
        for name in config.head_layers:
            state |= init_linear(nn.Linear(config.embedding_width, classes)).state_dict(prefix=f"{name}.")
        replaced = f"Replaced the head of {before} classes with" if before else "Added"
        log.warning(f"{replaced} an untrained head of {classes}.")
    else:
        log.warning(f"Left out the head of {before} classes; the model gives embeddings.")
    return Checkpoint(config, state, checkpoint.preprocessing)


def _cut_22k_head(checkpoint: Checkpoint) -> Checkpoint | None:
    """Keep only the ImageNet-1K rows of an ImageNet-22K head. None if it is not a 22K head in a known class order."""
    if (matches := match_22k_to_1k(checkpoint)) is None:
        return None
    log.warning("Cut the 22K head to ImageNet-1K. 22K lacks the class `teddy`, which will not be predicted.")
    config, state = replace(checkpoint.config, num_classes=1000), checkpoint.state
    # The missing class gets the mean of the others: never the highest logit, and a fair start for training.
    kept = [match for match in matches if match is not None]
    means = {key: state[key][kept].float().mean(0, keepdim=True) for key in rows_per_class(config)}
    fresh = {key: mean.repeat_interleave(1000, 0) for key, mean in means.items()}
    state = state | transfer_rows(state, fresh, config, matches)
    return Checkpoint(config, state, checkpoint.preprocessing, imagenet.names(), imagenet.synsets())
