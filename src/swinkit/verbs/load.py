"""`swinkit.load`."""

import os
from typing import Any

from swinkit import weights
from swinkit._errors import UsageError
from swinkit.inference import exported
from swinkit.inference.options import RunOptions
from swinkit.models import Network


def load(
    source: str | os.PathLike[str], *, runtime: str | None = None, device: str | None = None, **overrides: Any
) -> Network:
    """
    An exported .onnx file gives a model for `predict`, `embed` and `evaluate`. `runtime` and `device` say what runs it.
    """
    if exported.is_onnx(source):
        changes = {name: value for name, value in overrides.items() if value is not None}
        return exported.open_model(source, RunOptions(device, runtime=runtime), None, changes)
    if runtime is not None or device is not None:
        raise UsageError("runtime and device are for an .onnx file. Move any other model with model.to(device).")
    return weights.load(source, **overrides)


load.__doc__ = f"{weights.load.__doc__}{load.__doc__}"
