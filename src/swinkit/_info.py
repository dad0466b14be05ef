"""`swinkit.info`."""

from dataclasses import asdict, replace
from functools import cache
from os import PathLike
from typing import Any

from torch import nn

from swinkit import ops
from swinkit._device import pick_device
from swinkit._errors import SwinkitError
from swinkit.models import Config, DenseConfig, SwinConfig
from swinkit.models.costs import head_costs
from swinkit.weights import PRESETS, adapt, is_preset, loading, saved
from swinkit.weights.architecture import map_sizes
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
        "stages": _stages(_backbone(config), preprocessing.size),
        "head": head_costs(config, preprocessing.size),
        **_costs(config, preprocessing.size),
        "device": str(chosen),
        "kernel": ops.kernel_name(chosen),
        "presets": [
            {
                "name": name,
                "task": saved.task_of(preset.config),
                "size": preset.preprocessing.size,
                **_costs(preset.config, preset.preprocessing.size),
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


def _backbone(config: Config | DenseConfig) -> Config:
    return config.backbone if isinstance(config, DenseConfig) else replace(config, num_classes=0)


def _costs(config: Config | DenseConfig, size: tuple[int, int]) -> dict[str, int]:
    backbone, head = _backbone(config), head_costs(config, size)
    return {
        "parameters": _parameters(backbone) + head["parameters"],
        "multiply_adds": sum(stage["multiply_adds"] for stage in _stages(backbone, size)) + head["multiply_adds"],
    }


@cache
def _parameters(config: Config) -> int:
    return sum(parameter.numel() for parameter in skeleton(config).parameters())


def _stages(config: Config, size: tuple[int, int]) -> list[dict[str, Any]]:
    """Multiply-adds are counted as in the papers: linear layers and attention's two products, for real tokens."""
    swin = isinstance(config, SwinConfig)
    if isinstance(config, SwinConfig):
        plan: list[Any] = list(zip(config.widths, config.depths, config.heads, config.window, strict=True))
        prefix = 0
    else:
        plan, prefix = [(config.width, config.depth, config.heads, None)], 1 + config.distilled
    stages = []
    for index, (rows, columns) in enumerate(map_sizes(size, config.patch_size, len(plan))):
        width, blocks, heads, window = plan[index]
        tokens = rows * columns + prefix
        fan_in = 2 * width if index else config.in_channels * config.patch_size**2  # of patch merging, or embedding
        block = 4 * width + 2 * int(width * config.mlp_ratio) + 2 * (window**2 if swin else tokens)
        stages.append(
            {
                "shape": (width, rows, columns),
                "stride": config.patch_size << index,
                "blocks": blocks,
                "heads": heads,
                "window": window,
                "multiply_adds": width * (rows * columns * fan_in + blocks * tokens * block),
            }
        )
    return stages
