"""The model that a run starts from."""

import tempfile
from typing import Any

from swinkit import weights
from swinkit._log import log
from swinkit.data.fitting import fit_input
from swinkit.data.preprocess import override_preprocessing
from swinkit.data.samples import Samples
from swinkit.models import Backbone, Config, DenseNetwork, Network, Preprocessing, backbone_of
from swinkit.tasks.options import FlatOptions
from swinkit.weights.adapt import with_channels
from swinkit.weights.checkpoint import UnsupportedHead
from swinkit.weights.memory import require_memory


def starting_model(options: FlatOptions, train: Samples) -> Network:
    """`options.model`, whatever its task, adapted to the images' bands and value ranges and to the size and window.

    With `options.scratch`, only its config and preprocessing are to be used.
    """
    shape: dict[str, Any] = FlatOptions(size=options.size, window=options.window).given()
    backbone = weights.pretrained_backbone(options.model) if weights.is_preset(options.model) else None
    if weights.is_preset(options.model) and (options.scratch or backbone):
        rule = fit_input(train, options.bands)
        shape["in_channels"] = rule.channels
        model = weights.create(options.model, **shape)
        if backbone and not options.scratch:
            windows = model.config.backbone.windows  # one for each stage, so that none is cut to its map
            copy_backbone(weights.load(backbone, **shape | {"window": windows}), model)
    else:
        model = open_model(options.model, **shape)
        rule = fit_input(train, options.bands, None if options.scratch else model.preprocessing)
        model = with_channels(model, rule.channels)
    if isinstance(model, DenseNetwork) and model.task != options.task and not options.scratch:
        log.warning(f"The model was made to {model.task}, so only its backbone is used.")
    model.preprocessing = override_preprocessing(rule.apply_to(model.preprocessing), range=options.range)
    return model


def starting_backbone(options: FlatOptions, train: Samples) -> tuple[Backbone, Preprocessing]:
    """For a model with a linear head. A segmenter's or a detector's sizes do not suit one."""
    start = starting_model(options, train)
    preprocessing = start.backbone_preprocessing() if isinstance(start, DenseNetwork) else start.preprocessing
    return backbone_of(start), preprocessing


def build_model(config: Config) -> Any:
    """With fresh weights. One that cannot fit is refused first."""
    require_memory(config, copies=2)  # saving takes a copy
    return config.build()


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
        try:
            return weights.load(source, **overrides)
        except UnsupportedHead as error:
            if not error.keep_head:
                log.warning(f"Only the backbone of {source} is used, since {error.problem}")
            return weights.load(source, keep_head=error.keep_head, **overrides)
    with tempfile.TemporaryDirectory() as folder:
        weights.save(source, folder)
        return weights.load(folder, **overrides)
