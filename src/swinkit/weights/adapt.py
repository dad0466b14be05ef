"""The overrides of `load`. Each changes a checkpoint, and says what it did."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from swinkit._errors import UsageError, suggest
from swinkit.data.preprocess import adjust
from swinkit.models import Config, Preprocessing, SwinConfig, ViTConfig, build
from swinkit.models.classifier import initialise, make_head
from swinkit.models.config import patch_grid
from swinkit.models.layers import resize_grid
from swinkit.models.network import DenseConfig
from swinkit.weights import imagenet, values
from swinkit.weights.architecture import map_sizes
from swinkit.weights.checkpoint import Checkpoint, skeleton

logger = logging.getLogger("swinkit")


@dataclass(frozen=True)
class Overrides:
    """None leaves a thing as it is."""

    num_classes: int | None = None
    new_head: bool | None = None
    keep_head: bool | None = None
    in_channels: int | None = None
    size: tuple[int, int] | None = None
    window: int | Sequence[int] | None = None
    pretrained_window: int | Sequence[int] | None = None
    heads: int | Sequence[int] | None = None
    keep_shift: bool | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    dropout: float | None = None
    drop_path: float | None = None

    @staticmethod
    def of(given: dict[str, Any]) -> "Overrides":
        """Checked as far as they can be before anything is downloaded."""
        known = [field.name for field in fields(Overrides)]
        for name in given.keys() - known:
            meant = f" Did you mean {_PEERS_NAMES[name]!r}?" if name in _PEERS_NAMES else suggest(name, known)
            raise UsageError(f"There is no override {name!r}.{meant or ' They are ' + ', '.join(known) + '.'}")
        given = {name: value for name, value in given.items() if value is not None}
        for name, hint in _SIMPLE.items():
            if name in given:
                given[name] = values.typed(name, given[name], hint)
        if "size" in given:
            given["size"] = values.each("size", given["size"], 2)
        return Overrides(**given)


_SIMPLE = {"num_classes": int, "in_channels": int, "new_head": bool, "keep_shift": bool}
_SIMPLE |= {"keep_head": bool, "dropout": float, "drop_path": float}
_PEERS_NAMES = {"img_size": "size", "image_size": "size", "in_chans": "in_channels", "num_labels": "num_classes"}


def apply(checkpoint: Checkpoint, overrides: Overrides) -> Checkpoint:
    config = checkpoint.config
    if isinstance(config, DenseConfig):
        return _dense(checkpoint, overrides)
    if overrides.heads is not None:
        heads = config.heads if isinstance(config.heads, tuple) else (config.heads,)
        if values.each("heads", overrides.heads, len(heads)) != heads:
            raise UsageError(f"This model was made with heads {config.heads}, and weights cannot be adapted to others.")
    for name in ("window", "pretrained_window", "keep_shift"):
        if isinstance(config, ViTConfig) and getattr(overrides, name) is not None:
            raise UsageError(f"A ViT has no windows, so it takes no `{name}`.")

    if overrides.size is not None:
        checkpoint = _resize(checkpoint, overrides.size)
    if overrides.window is not None:
        checkpoint = _window(checkpoint, overrides)
    if overrides.in_channels not in (None, config.in_channels):
        checkpoint = _channels(checkpoint, overrides.in_channels)
    if overrides.new_head or overrides.num_classes not in (None, config.num_classes):
        checkpoint = _head(checkpoint, overrides)

    config = checkpoint.config
    plain = {name: getattr(overrides, name) for name in ("keep_shift", "dropout", "drop_path")}
    config = replace(config, **{name: value for name, value in plain.items() if value is not None})
    if isinstance(config, SwinConfig) and overrides.pretrained_window is not None:
        config = replace(config, pretrained_window=pretrained_windows(config, overrides.pretrained_window))
    preprocessing = normalising(checkpoint.preprocessing, overrides.mean, overrides.std)
    return replace(checkpoint, config=config, preprocessing=preprocessing)


def _dense(checkpoint: Checkpoint, overrides: Overrides) -> Checkpoint:
    backbone = apply(checkpoint.backbone(), replace(overrides, num_classes=None, new_head=None))
    if overrides.num_classes == 0:
        logger.warning("Left out all but the backbone; the model gives feature maps and embeddings.")
        return replace(backbone, source=checkpoint.source)
    checkpoint, before = checkpoint.with_backbone(backbone), checkpoint.config.num_classes
    count = before if overrides.num_classes is None else overrides.num_classes
    if count == before and not overrides.new_head:
        return checkpoint
    config = _changed(checkpoint.config, num_classes=count)
    logger.warning(f"Replaced the layers that score {before} classes with untrained ones for {count}.")
    return Checkpoint(config, checkpoint.state | _class_layers(config), checkpoint.preprocessing)


def _class_layers(config: DenseConfig) -> dict[str, Tensor]:
    """Fresh tensors, as the head starts them, for those whose shape follows the number of classes."""
    swin = config.backbone if isinstance(config.backbone, SwinConfig) else None
    shallow = replace(swin, depths=(1,) * len(swin.depths)) if swin else _changed(config.backbone, depth=1)
    config = replace(config, backbone=shallow)  # which is quicker to make
    other = skeleton(replace(config, num_classes=1 if config.num_classes > 1 else 2)).state_dict()
    return {key: tensor for key, tensor in build(config).state_dict().items() if tensor.shape != other[key].shape}


def normalising(preprocessing: Preprocessing, mean: Any, std: Any) -> Preprocessing:
    given, channels = {"mean": mean, "std": std}, len(preprocessing.mean)
    changes: dict[str, Any] = {n: values.each(n, v, channels, float) for n, v in given.items() if v is not None}
    for name, numbers in changes.items():
        if max(numbers) > 10:
            raise UsageError(f"{name} is for values from 0 to 1. Divide {given[name]} by 255, or by the data's range.")
    return replace(preprocessing, **changes)


def fitted_windows(config: SwinConfig, window: Any, size: tuple[int, int] | None) -> tuple[int, ...]:
    """With a size, one number for all stages is cut to each stage's map, as the authors' classifier does."""
    windows = values.each("window", window, len(config.depths))
    if size is None or config.keep_shift or hasattr(window, "__len__"):
        return windows
    return tuple(min(windows[0], *sides) for sides in map_sizes(size, config.patch_size, len(windows)))


def pretrained_windows(config: SwinConfig, window: Any) -> tuple[int, ...]:
    """One number is scaled down in a stage whose own window is: 12 with (16, 16, 16, 8) means (12, 12, 12, 6)."""
    if config.version != 2:
        raise UsageError("Only Swin V2 takes a `pretrained_window`.")
    windows = values.each("pretrained_window", window, len(config.depths))
    if hasattr(window, "__len__"):
        return windows
    return tuple(max(1, windows[0] * own // max(config.window)) for own in config.window)


def _changed(config: Config | DenseConfig, **changes: Any) -> Any:
    config = replace(config, **changes)
    values.check_limits(config)
    return config


def _resize(checkpoint: Checkpoint, size: tuple[int, int]) -> Checkpoint:
    config, state = _changed(checkpoint.config, image_size=size), dict(checkpoint.state)
    old, new = patch_grid(checkpoint.trunk), patch_grid(config)
    if "pos_embed" in state and old != new:
        tokens = state["pos_embed"][0].float()
        prefix, antialias = len(tokens) - old[0] * old[1], isinstance(config, ViTConfig) and config.antialias
        grid = resize_grid(tokens[prefix:].unflatten(0, old), new, antialias)
        state["pos_embed"] = torch.cat([tokens[:prefix], grid.flatten(0, 1)])[None]
        logger.warning(f"Resized the positions from a grid of {old[0]} x {old[1]} to {new[0]} x {new[1]}.")
    return replace(checkpoint, config=config, state=state, preprocessing=adjust(checkpoint.preprocessing, size=size))


def _window(checkpoint: Checkpoint, overrides: Overrides) -> Checkpoint:
    old, state = checkpoint.config, dict(checkpoint.state)
    assert isinstance(old, SwinConfig)
    windows = fitted_windows(old, overrides.window, overrides.size)
    own_number = not hasattr(overrides.window, "__len__") and windows[0] == max(old.window)
    if windows == old.window or (own_number and overrides.size is None):
        return checkpoint
    config = _changed(old, window=windows)
    if old.version == 2:
        config = replace(config, pretrained_window=old.pretrained_window or old.window)
        logger.warning(f"Changed the windows from {old.window} to {windows}. V2's bias network is kept as it is.")
        return replace(checkpoint, config=config)
    for key in [key for key in state if key.endswith("relative_position_bias_table")]:
        stage = int(key.split(".")[1])
        before, after = 2 * old.window[stage] - 1, 2 * windows[stage] - 1
        state[key] = resize_grid(state[key].float().unflatten(0, (before, before)), (after, after)).flatten(0, 1)
    logger.warning(f"Resized the bias tables from windows {old.window} to {windows}.")
    return replace(checkpoint, config=config, state=state)


def _channels(checkpoint: Checkpoint, count: Any) -> Checkpoint:
    """As timm does: one channel takes the sum of the filters, and any other count repeats them at the same gain."""
    config, before = _changed(checkpoint.config, in_channels=count), checkpoint.config.in_channels
    weight, old = checkpoint.state["patch_embed.proj.weight"].float(), checkpoint.preprocessing
    if count == 1:
        weight, how = weight.sum(1, keepdim=True), "summed"
        mean, std = (sum(old.mean) / before,), (sum(old.std) / before,)
    else:
        source = [channel % before for channel in range(count)]
        weight, how = weight[:, source] * (before / count), "repeated and rescaled"
        mean, std = (tuple(numbers[channel] for channel in source) for numbers in (old.mean, old.std))  # type: ignore[assignment]
    logger.warning(f"Adapted the first layer from {before} to {count} channels: its filters were {how}.")
    state = checkpoint.state | {"patch_embed.proj.weight": weight}
    return replace(checkpoint, config=config, state=state, preprocessing=replace(old, mean=mean, std=std, ranges=None))


def _head(checkpoint: Checkpoint, overrides: Overrides) -> Checkpoint:
    before = checkpoint.config.num_classes
    count = before if overrides.num_classes is None else overrides.num_classes
    config = _changed(checkpoint.config, num_classes=count)
    heads = {key: tensor for key, tensor in checkpoint.state.items() if key.startswith(("head.", "head_dist."))}
    state = {key: tensor for key, tensor in checkpoint.state.items() if key not in heads}
    if count == 1000 and not overrides.new_head and (rows := _rows_of_1k(checkpoint)):
        logger.warning("Cut the 22K head to ImageNet-1K. 22K lacks the class `teddy`, which will not be predicted.")
        state |= {key: _take(tensor.float(), rows) for key, tensor in heads.items()}
        return Checkpoint(config, state, checkpoint.preprocessing, imagenet.names(), imagenet.synsets())
    for name in ("head", "head_dist") if getattr(config, "distilled", False) else ("head",):
        head = make_head(len(state["norm.weight"]), count).apply(initialise)
        state |= head.state_dict(prefix=f"{name}.")
    if count:
        replaced = f"Replaced the head of {before} classes with" if before else "Added"
        logger.warning(f"{replaced} an untrained head of {count}.")
    else:
        logger.warning(f"Left out the head of {before} classes; the model gives embeddings.")
    return Checkpoint(config, state, checkpoint.preprocessing)


def _rows_of_1k(checkpoint: Checkpoint) -> list[int | None] | None:
    """Where a 22K head has each 1K class: by its own synsets, or else in Google's and the Swin authors' order."""
    config = checkpoint.config
    if config.num_classes not in (21841, 21843):
        return None
    row_of = {name: row for row, name in enumerate(checkpoint.label_ids or checkpoint.labels or ())}
    if imagenet.synsets()[0] in row_of:
        return [row_of.get(synset) for synset in imagenet.synsets()]
    # A ViT's 21,841 rows are in another order, for which there is no map here.
    return imagenet.rows_in_22k() if config.num_classes == 21843 or isinstance(config, SwinConfig) else None


def _take(tensor: Tensor, rows: list[int | None]) -> Tensor:
    """The missing class gets the mean of the others: never the highest logit, and a fair start for training."""
    mean = tensor[[row for row in rows if row is not None]].mean(0)
    return torch.stack([mean if row is None else tensor[row] for row in rows])
