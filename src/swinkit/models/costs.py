"""A model's parameters and multiply-adds for one image, from its config alone."""

from typing import NamedTuple

import torch
from torch import nn

from swinkit.models import BackboneConfig, Config, DenseConfig, DenseNetwork
from swinkit.models.network import meta_model


class Costs(NamedTuple):
    parameters: int
    multiply_adds: int


def model_costs(config: Config, size: tuple[int, int]) -> tuple[Costs, Costs]:
    """The costs of the whole model, and of all that follows its backbone."""
    model = meta_model(config)
    head = _dense_head(model, size) if isinstance(config, DenseConfig) else _linear_head(config)
    # The papers leave out padded tokens, which a counter would include, so a backbone states its own cost.
    backbone = sum(stage.multiply_adds for stage in config.backbone.stages(size))
    return Costs(_parameters(model), backbone + head.multiply_adds), head


def _linear_head(config: BackboneConfig) -> Costs:
    outputs, width = config.num_classes * len(config.head_layers), config.embedding_width
    return Costs(outputs * (width + 1), outputs * width)


def _dense_head(model: DenseNetwork, size: tuple[int, int]) -> Costs:
    from torch.utils.flop_counter import FlopCounterMode

    backbone = model.config.backbone
    shapes = zip(backbone.feature_channels, backbone.map_sizes(size), strict=True)
    maps = [torch.empty(1, channels, *sides, device="meta") for channels, sides in shapes]
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model.eval().run_layers(model.pyramid(maps, size))
    return Costs(_parameters(model) - _parameters(model.backbone), counter.get_total_flops() // 2)


def _parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
