"""The parameters and multiply-adds of all that follows a backbone, from the config alone.

Building a detector to count them would import torchvision, which takes longer than the rest of `swinkit info`.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from swinkit.models.backbones.base import BackboneConfig
from swinkit.models.detection.config import DetectorConfig
from swinkit.models.detection.levels import BOX_SIDE, MASK_SIDE, level_of, neck_levels
from swinkit.models.network import DenseConfig
from swinkit.models.pyramid import Pyramid
from swinkit.models.upernet import UperNetConfig

_BIAS, _NORM = 1, 2


class _Layer(NamedTuple):
    fan_in: int
    width: int
    uses: int  # the cells or regions of one image that it is applied to in inference
    vectors: int = _BIAS  # parameters for each output, besides its weights


def head_costs(config: BackboneConfig | DenseConfig, size: tuple[int, int]) -> dict[str, int]:
    """For one image. A detector is taken to score all its proposals, and to give the most masks that it can."""
    layers = list(_layers(config, size))
    return {
        "parameters": sum(layer.width * (layer.fan_in + layer.vectors) for layer in layers),
        "multiply_adds": sum(layer.width * layer.fan_in * layer.uses for layer in layers),
    }


def _layers(config: BackboneConfig | DenseConfig, size: tuple[int, int]) -> Iterator[_Layer]:
    if not isinstance(config, DenseConfig):
        yield from [_Layer(config.feature_channels[-1], config.num_classes, 1)] * len(config.head_layers)
    else:
        with torch.device("meta"):
            pyramid = Pyramid(config.backbone)
        if pyramid.resamples:
            (quarter, half, width, _), patches = pyramid.channels, _cells(size, pyramid.patch_size)
            yield _Layer(4 * width, half, patches)
            yield _Layer(4 * width, half, patches, _BIAS + _NORM)
            yield _Layer(4 * half, quarter, 4 * patches)
        if isinstance(config, UperNetConfig):
            yield from _upernet(config, pyramid.channels, [_cells(size, stride) for stride in pyramid.strides])
        elif isinstance(config, DetectorConfig):
            yield from _detector(config, pyramid, size)


def _cells(size: tuple[int, int], stride: float) -> int:
    return math.ceil(size[0] / stride) * math.ceil(size[1] / stride)


def _upernet(config: UperNetConfig, channels: Sequence[int], cells: Sequence[int]) -> Iterator[_Layer]:
    width = config.width
    for side in config.pool_sizes:
        yield _Layer(channels[-1], width, side**2, _NORM)
    yield _Layer(9 * (channels[-1] + len(config.pool_sizes) * width), width, cells[-1], _NORM)
    for count, uses in zip(channels[:-1], cells, strict=False):
        yield _Layer(count + 9 * width, width, uses, 2 * _NORM)  # a lateral, and its level's convolution
    yield _Layer(9 * len(channels) * width, width, cells[0], _NORM)
    yield _Layer(width, config.num_classes, cells[0])
    if config.auxiliary_width:
        yield _Layer(9 * channels[:3][-1], config.auxiliary_width, 0, _NORM)
        yield _Layer(config.auxiliary_width, config.num_classes, 0)


def _detector(config: DetectorConfig, pyramid: Pyramid, size: tuple[int, int]) -> Iterator[_Layer]:
    width = config.width
    skipped, strides = neck_levels(config, pyramid.strides)
    channels, cells = pyramid.channels[skipped:], [_cells(size, stride) for stride in strides]
    for count, uses in zip(channels, cells, strict=False):
        yield _Layer(count + 9 * width, width, uses, 2 * (_NORM if config.norm else _BIAS))
    if config.head == "atss":
        yield from (_Layer(9 * width, width, uses) for uses in cells[len(channels) :])
        yield from [_Layer(9 * width, width, sum(cells), _NORM)] * 2 * config.box_convs
        yield _Layer(9 * width, config.num_classes + 4 + 1, sum(cells))  # classes, a box and its quality
        yield _Layer(0, len(cells), 0)  # each level's scale
    else:
        proposing = sum(cells[level_of(config.min_stride, strides) :])
        yield _Layer(9 * width, width, proposing)
        yield _Layer(width, 3 * (1 + 4), proposing)  # a score and a box for each of three anchors
        yield from _regions(config)


def _regions(config: DetectorConfig) -> Iterator[_Layer]:
    width, regions = config.width, max(config.proposals, 2 * config.max_detections)
    for stage in range(config.stages):
        yield from [_Layer(9 * width, width, regions * BOX_SIDE**2, _NORM)] * config.box_convs
        for layer in range(config.box_fcs):
            fan_in = config.fc_width if layer else width * BOX_SIDE**2
            yield _Layer(fan_in, config.fc_width, regions, _BIAS + _NORM * config.norm)
        boxes = 4 * (config.num_classes if config.class_boxes else 1)
        iou = config.iou_scores and stage == config.stages - 1
        yield _Layer(config.fc_width, config.num_classes + 1 + boxes + iou, regions)
    cells = config.max_detections * (MASK_SIDE // 2) ** 2
    for _ in range(config.mask_heads if config.masks else 0):
        yield from [_Layer(9 * width, width, cells, _NORM if config.norm else _BIAS)] * config.mask_convs
        yield _Layer(4 * width, width, cells)
        yield _Layer(width, config.num_classes, 4 * cells)
