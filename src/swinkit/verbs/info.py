"""`swinkit.info`."""

from dataclasses import asdict
from os import PathLike
from typing import Any

from torch import nn

from swinkit import ops
from swinkit._device import pick_device
from swinkit.models.costs import model_costs
from swinkit.models.network import meta_model
from swinkit.optimizing import describe_precisions
from swinkit.weights import PRESETS, adapt, is_preset, loading, saved
from swinkit.weights.checkpoint import Checkpoint, prefix_errors
from swinkit.weights.overrides import Overrides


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
    total, head = model_costs(config, preprocessing.size)
    return {
        "model": type(model).__name__ if isinstance(model, nn.Module) else str(model),
        "source": preset and preset.source,
        "licence": preset and preset.licence,
        "scores": preset and preset.scores,
        "task": outline.task,
        "architecture": saved.describe(config),
        "preprocessing": asdict(preprocessing),
        "size": preprocessing.size,
        "stages": [stage._asdict() for stage in config.backbone.stages(preprocessing.size)],
        "head": head._asdict(),
        **total._asdict(),
        "device": str(chosen),
        "kernel": ops.kernel_name(chosen),
        "precisions": describe_precisions(chosen),
        "presets": [
            {
                "name": name,
                "task": preset.task,
                "size": preset.preprocessing.size,
                **preset.costs._asdict(),
                "source": preset.source,
                "licence": preset.licence,
                "scores": preset.scores,
            }
            for name, preset in PRESETS.items()
        ],
    }


def _outline(model: nn.Module | str | PathLike[str], overrides: dict[str, Any]) -> Checkpoint:
    """The checkpoint that `load` would read. A preset's tensors have shapes and no values."""
    if isinstance(model, nn.Module):
        with prefix_errors("Cannot describe the model"):
            checkpoint = Checkpoint.from_model(model)
    elif is_preset(model):
        preset = PRESETS[str(model)]
        checkpoint = Checkpoint(preset.config, meta_model(preset.config).state_dict(), preset.preprocessing)
    else:
        return loading.read(model, overrides)
    return adapt.apply(checkpoint, Overrides.of(overrides))
