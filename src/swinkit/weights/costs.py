"""The parameters and multiply-adds of a whole model, and of its backbone's stages, from the config alone."""

from dataclasses import replace
from functools import cache
from typing import Any

from swinkit.models import BackboneConfig, Config
from swinkit.models.costs import head_costs
from swinkit.weights.checkpoint import meta_model


def totals(config: Config, size: tuple[int, int]) -> dict[str, int]:
    backbone, head = replace(config.backbone, num_classes=0), head_costs(config, size)
    return {
        "parameters": _parameters(backbone) + head["parameters"],
        "multiply_adds": sum(stage["multiply_adds"] for stage in stages(config, size)) + head["multiply_adds"],
    }


@cache
def _parameters(config: BackboneConfig) -> int:
    return sum(parameter.numel() for parameter in meta_model(config).parameters())


def stages(config: Config, size: tuple[int, int]) -> list[Any]:
    return config.backbone.stages(size)
