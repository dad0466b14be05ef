"""Exporting a detector, whose outputs are a varying number of boxes."""

import math
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_iou

from swinkit.data.preprocess import ImageLoader
from swinkit.tasks.detect.inference import prepare
from swinkit.tasks.exportable import ExportRules

_MATCHED = 0.9  # the share of the boxes that must match; rounding decides near ties
_CONFIDENT_SCORE = 0.3  # the score from which a detection counts when INT8 is compared with float

Output = dict[str, Tensor]  # of one image


class Export(ExportRules):
    # A detector finds nothing in noise, and two empty results would always agree.
    verify_with = {"min_score": 0.0}  # noqa: RUF012 (never changed)

    def constants(self, model: Any) -> dict[str, float]:
        return {"min_score": model.config.min_score, "max_detections": float(model.config.max_detections)}

    def output_names(self, model: Any) -> list[str]:
        return list(model.flat_outputs)

    def forward(self, model: Any, x: Tensor, *constants: Tensor) -> Any:
        return model.flat(x, min_score=constants[0], max_detections=constants[1])

    def reference(self, model: Any, x: Tensor) -> list[Output]:
        return model(x, paste=False, **self.verify_with)

    def error(self, expected: list[Output], actual: list[Output], precision: str) -> tuple[float, float]:
        return max(map(_box_error if precision == "fp32" else _score_error, expected, actual)), 1.0

    def unlabelled_input(self, loader: ImageLoader, path: str, fixed_size: bool) -> Tensor:
        return prepare(loader.load(path), loader.preprocessing, loader.preprocessing.size if fixed_size else None).image

    def agreement(self, model: Any, exact: Output, quantised: Output) -> Tensor:
        return torch.cat([_matched_boxes(exact, quantised), _matched_boxes(quantised, exact)])


def _matched_boxes(ours: Output, theirs: Output) -> Tensor:
    same = (box_iou(ours["boxes"], theirs["boxes"]) >= 0.5) & (ours["labels"][:, None] == theirs["labels"])
    return same.any(1)[ours["scores"] >= _CONFIDENT_SCORE]


def _box_error(expected: Output, actual: Output) -> float:
    """How far each detection is from its nearest of the same class, in each output's share of its largest value."""
    if not len(expected["scores"]) or not len(actual["scores"]):
        return float(len(expected["scores"]) != len(actual["scores"]))
    distance = (expected["labels"][:, None] != actual["labels"]).float()
    for name in expected.keys() - {"labels"}:
        ours, theirs = (found[name].reshape(len(found[name]), -1) for found in (expected, actual))
        distance = distance.maximum(torch.cdist(ours, theirs, p=math.inf) / ours.max().clamp(min=1e-6))
    return max(float(distance.amin(axis).quantile(_MATCHED, interpolation="higher")) for axis in (0, 1))


def _score_error(expected: Output, actual: Output) -> float:
    """On noise, lower precision finds other boxes, but the sorted scores barely change."""
    ours, theirs = expected["scores"], actual["scores"]
    if not (count := min(len(ours), len(theirs))):
        return float(len(ours) != len(theirs))
    return float((ours[:count] - theirs[:count]).abs().median() / ours.max().clamp(min=1e-6))
