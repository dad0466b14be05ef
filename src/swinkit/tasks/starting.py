"""The model that a run starts from."""

import tempfile
from dataclasses import replace
from typing import Any

from swinkit import weights
from swinkit._log import log
from swinkit.data.preprocess import fit_bands, override_preprocessing
from swinkit.data.samples import Samples
from swinkit.models import DenseNetwork, Network, backbone_of
from swinkit.tasks.options import FlatOptions


def starting_model(options: FlatOptions, train: Samples) -> Network:
    """`options.model`, whatever its task, adapted to the images' bands and value ranges and to the size and window.

    With `options.scratch`, only its config and preprocessing are to be used.
    """
    channels, ranges = fit_bands(train)
    shape: dict[str, Any] = FlatOptions(size=options.size, window=options.window).given() | {"in_channels": channels}
    if options.scratch and weights.is_preset(options.model):
        model = weights.create(options.model, **shape)
    elif weights.is_preset(options.model) and (backbone := weights.pretrained_backbone(options.model)):
        model = weights.create(options.model, **shape)
        windows = model.config.backbone.windows  # one for each stage, so that none is cut to its map
        copy_backbone(weights.load(backbone, **shape | {"window": windows}), model)
    else:
        model = open_model(options.model, **shape)
    if (own := model.preprocessing.ranges) and own != ranges and not (options.range or options.scratch):
        log.warning(
            f"The model was trained on values from {own[0][0]:g} to {own[0][1]:g} (in the first band), "
            "but this run scales them to suit its own data. To choose the scaling, give --range LO HI."
        )
    if isinstance(model, DenseNetwork) and model.task != options.task and not options.scratch:
        log.warning(f"The model was made to {model.task}, so only its backbone is used.")
    model.preprocessing = override_preprocessing(replace(model.preprocessing, ranges=ranges), range=options.range)
    return model


def copy_backbone(source: Network, target: Network) -> None:
    """Copy all but a classifier's head. Norms on the feature maps stay fresh if the source has none."""
    old, new = backbone_of(source), backbone_of(target)
    norms = tuple(f"{name}." for name in new.feature_only_layers())
    heads = tuple(f"{name}." for name in old.config.head_layers)
    fresh = {key: tensor for key, tensor in new.state_dict().items() if key.startswith(norms)}
    new.load_state_dict(fresh | {key: tensor for key, tensor in old.state_dict().items() if not key.startswith(heads)})


def open_model(source: Any, **overrides: Any) -> Network:
    """A model that the run may change. One passed as an object is copied through a file, so the caller's is safe."""
    if isinstance(source, str):
        return weights.load(source, **overrides)
    with tempfile.TemporaryDirectory() as folder:
        weights.save(source, folder)
        return weights.load(folder, **overrides)
