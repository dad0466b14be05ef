"""`swinkit.explain`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from swinkit._errors import UsageError
from swinkit._files import check_folder, expand_home
from swinkit.data.stream import Images, expand
from swinkit.explaining.explainer import NO_GRADIENTS, Explainer
from swinkit.explaining.results import Explanation
from swinkit.inference.exported import is_onnx
from swinkit.inference.options import RunOptions
from swinkit.inference.runner import Model, Runner
from swinkit.inference.streams import Stream, streaming
from swinkit.optimizing import refuse_frozen
from swinkit.verbs.overrides import check_overrides


@streaming
def explain(
    model: Model,
    images: Images,
    *,
    label: str | int | None = None,
    pixel: Sequence[int] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    size: int | Sequence[int] | None = None,
    range: Sequence[float] | None = None,
    bands: int | Sequence[int] | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    workers: int | None = None,
    **overrides: Any,
) -> Stream[Explanation]:
    """Give each image's heat map, in order, as the batches are done. `model` and `images` are as in `predict`.

    `label` is the class to explain, by name, synset or index; by default, each image's best. A ViT also gives its
    attention rollout. With `pixel`, an (x, y) of the upright photo, a Swin also gives what that pixel attends to.
    `out` names a folder for pictures. With it, all the work is done before returning.
    """
    check_overrides(explain, overrides)
    if is_onnx(model):  # before opening it asks for a runtime
        raise UsageError(NO_GRADIENTS)
    refuse_frozen(model, "explain")
    folder = None if out is None else check_folder(Path(expand_home(out)), overwrite)
    options = RunOptions(device, precision, batch_size, workers)
    runner = Runner(model, options, size=size, range=range, bands=bands, overrides=overrides, gradients=True)
    results = Explainer(runner, label, pixel).results(expand(images, folder), folder, overwrite)
    return Stream(results, images, "Explaining", bool(folder), folder, _lines)


def _lines(result: Explanation) -> list[str]:
    return [f"{result.score:6.1%}  {result.label}", *result.pictures]
