"""The parameters and multiply-adds of a whole model, and of its backbone's stages, from the config alone."""

from dataclasses import replace
from functools import cache
from typing import Any

from swinkit.models import Config, DenseConfig, SwinConfig
from swinkit.models.costs import head_costs
from swinkit.weights.architecture import map_sizes
from swinkit.weights.checkpoint import skeleton


def _backbone(config: Config | DenseConfig) -> Config:
    return config.backbone if isinstance(config, DenseConfig) else replace(config, num_classes=0)


def totals(config: Config | DenseConfig, size: tuple[int, int]) -> dict[str, int]:
    backbone, head = _backbone(config), head_costs(config, size)
    return {
        "parameters": _parameters(backbone) + head["parameters"],
        "multiply_adds": sum(stage["multiply_adds"] for stage in stages(config, size)) + head["multiply_adds"],
    }


@cache
def _parameters(config: Config) -> int:
    return sum(parameter.numel() for parameter in skeleton(config).parameters())


def stages(whole: Config | DenseConfig, size: tuple[int, int]) -> list[dict[str, Any]]:
    """Multiply-adds are counted as in the papers: linear layers and attention's two products, for real tokens."""
    config = _backbone(whole)
    swin = isinstance(config, SwinConfig)
    if isinstance(config, SwinConfig):
        plan: list[Any] = list(zip(config.widths, config.depths, config.heads, config.window, strict=True))
        prefix = 0
    else:
        plan, prefix = [(config.width, config.depth, config.heads, None)], 1 + config.distilled
    found, taps = [], 9 if isinstance(config, SwinConfig) and config.patch_pool else 1
    for index, (rows, columns) in enumerate(map_sizes(size, config.patch_size, len(plan))):
        width, blocks, heads, window = plan[index]
        tokens = rows * columns + prefix
        fan_in = 2 * width if index else config.in_channels * config.patch_size**2 * taps  # of merging, or embedding
        block = 4 * width + 2 * int(width * config.mlp_ratio) + 2 * (window**2 if swin else tokens)
        found.append(
            {
                "shape": (width, rows, columns),
                "stride": config.patch_size << index,
                "blocks": blocks,
                "heads": heads,
                "window": window,
                "multiply_adds": width * (rows * columns * fan_in + blocks * tokens * block),
            }
        )
    return found
