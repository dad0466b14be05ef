"""`swinkit.info`."""

from dataclasses import asdict
from os import PathLike
from typing import Any

from torch import nn

from swinkit import ops
from swinkit._device import pick_device
from swinkit._errors import SwinkitError
from swinkit.models.costs import head_costs
from swinkit.weights import PRESETS, adapt, costs, is_preset, loading, saved
from swinkit.weights.checkpoint import Checkpoint, Unusable, skeleton


def info(
    model: nn.Module | str | PathLike[str] = "swin_t", *, device: str | None = None, **overrides: Any
) -> dict[str, Any]:
    """A model's stages, shapes, parameters and multiply-adds; the kernel in use on `device`; and the presets.

    `model` is a model or whatever `load` takes, and `overrides` are those of `load`, such as `size`. A preset's
    weights are not downloaded.
    """
    chosen = pick_device(device)
    outline = _outline(model, overrides)
    config, preprocessing = outline.config, outline.preprocessing
    preset = PRESETS[str(model)] if is_preset(model) else None
    return {
        "model": type(model).__name__ if isinstance(model, nn.Module) else str(model),
        "source": preset and preset.source,
        "licence": preset and preset.licence,
        "task": saved.task_of(config),
        "architecture": saved.describe(config),
        "preprocessing": asdict(preprocessing),
        "size": preprocessing.size,
        "stages": costs.stages(config, preprocessing.size),
        "head": head_costs(config, preprocessing.size),
        **costs.totals(config, preprocessing.size),
        "device": str(chosen),
        "kernel": ops.kernel_name(chosen),
        "presets": [
            {
                "name": name,
                "task": saved.task_of(preset.config),
                "size": preset.preprocessing.size,
                **costs.totals(preset.config, preset.preprocessing.size),
                "source": preset.source,
                "licence": preset.licence,
            }
            for name, preset in PRESETS.items()
        ],
    }


def _outline(model: nn.Module | str | PathLike[str], overrides: dict[str, Any]) -> Checkpoint:
    """What `load` would give. A preset's tensors have shapes and no values."""
    if isinstance(model, nn.Module):
        try:
            checkpoint = Checkpoint.from_model(model)
        except Unusable as error:
            raise SwinkitError(f"Cannot describe the model: {error}") from None
    elif is_preset(model):
        config, preprocessing, *_ = PRESETS[str(model)]
        checkpoint = Checkpoint(config, skeleton(config).state_dict(), preprocessing)
    else:
        return loading.read(model, overrides)
    return adapt.apply(checkpoint, adapt.Overrides.of(overrides))
