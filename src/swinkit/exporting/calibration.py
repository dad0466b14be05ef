"""The images that INT8 is calibrated on, and how a quantised file compares with the float one on others."""

import logging
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from swinkit._errors import SwinkitError, UsageError
from swinkit._numbers import evenly_spaced
from swinkit._progress import with_progress
from swinkit.data.files import walk
from swinkit.data.images import UnreadableImage
from swinkit.data.preprocess import ImageLoader
from swinkit.data.tensors import normalize, resize_to_float
from swinkit.inference.exported import Exported

log = logging.getLogger("swinkit")

MAX_IMAGES = 200
_HELD_OUT = 4  # one image in this many is kept for the comparison
_CONFIDENT_SCORE = 0.3  # the score from which a detection counts in the comparison
_MAX_ERROR = 0.7  # relative to the outputs' RMS. A file with more is refused


class Calibration:
    """An evenly spread sample of a folder's images, each read as `predict` would read it for this task."""

    def __init__(self, folder: Path, task: str, loader: ImageLoader, fixed: bool) -> None:
        if not folder.is_dir():
            raise UsageError(f"calibrate takes a folder of images, and {folder} is not a folder.")
        self.task, self.loader, self.fixed = task, loader, fixed
        found, paths = list(walk(str(folder))), []
        self.unreadable: list[dict[str, str]] = []
        for index in evenly_spaced(len(found), MAX_IMAGES):
            try:
                self.read(found[index])
                paths.append(found[index])
            except UnreadableImage as error:
                log.error(str(error))
                self.unreadable.append({"path": found[index], "error": error.reason})
        if len(paths) < 2:
            raise SwinkitError(f"Calibration needs two readable images or more, and {folder} has {len(paths)}.")
        self.held_out = paths[::_HELD_OUT]
        self.paths = [path for index, path in enumerate(paths) if index % _HELD_OUT]

    def inputs(self, batch: int) -> Iterator[np.ndarray]:
        for path in with_progress(self.paths, len(self.paths), "Calibrating"):
            yield self.read(path).repeat(batch, 1, 1, 1).numpy()

    def read(self, path: str) -> Tensor:
        """A batch of one."""
        if self.task == "classify":
            return self.loader.prepare(path)[None]
        steps, image = self.loader.preprocessing, self.loader.load(path)
        if self.task == "detect":
            from swinkit.tasks.detect.inference import prepare

            x = prepare(image, steps, steps.size if self.fixed else None).image
        else:  # the middle tile, at the scale that the model works at
            scale = steps.resize / min(image.shape[1:]) if steps.resize else 1
            for axis, side in enumerate(steps.size, 1):
                kept = min(max(int(side / scale), 1), image.shape[axis])
                image = image.narrow(axis, (image.shape[axis] - kept) // 2, kept)
            height, width = (max(round(side * scale), 1) for side in image.shape[1:])
            x = normalize(resize_to_float(image, (height, width), steps.interpolation), steps)
        return (F.pad(x, (0, steps.size[1] - x.shape[2], 0, steps.size[0] - x.shape[1])) if self.fixed else x)[None]

    def compare(self, exact: Exported, quantised: Exported) -> dict[str, Any]:
        """Agreement on the held-out images, and each model's time for one. They alternate, so load affects both."""
        seconds: tuple[list[float], list[float]] = [], []
        same = total = error = spread = 0.0
        for model in (exact, quantised):
            model(self.read(self.held_out[0]))  # a first call is slow
        for path in with_progress(self.held_out, len(self.held_out), "Comparing"):
            x, outputs = self.read(path), []
            for model, times in zip((exact, quantised), seconds, strict=True):
                start = time.perf_counter()
                outputs.append(model(x)[0])
                times.append(time.perf_counter() - start)
            agreed = _agreement(exact, *outputs)
            same, total = same + float(agreed.sum()), total + agreed.numel()
            if self.task != "detect":
                error += float((outputs[0] - outputs[1]).square().sum())
                spread += float(outputs[0].square().sum())
        if not error <= _MAX_ERROR**2 * spread:
            raise SwinkitError("In INT8 this model's outputs are mostly error, so nothing was written. Try --fp16.")
        return {
            "calibration_images": len(self.paths),
            "compared_images": len(self.held_out),
            "agreement": same / total if total else None,
            "float_seconds": statistics.median(seconds[0]),
            "seconds": statistics.median(seconds[1]),
            "unreadable": self.unreadable,
        }


def _agreement(model: Exported, exact: Any, quantised: Any) -> Tensor:
    """For each of one image's answers (its label, a pixel's class or a box), whether both models give it."""
    if model.task == "detect":
        return torch.cat([_matched_boxes(*pair) for pair in ((exact, quantised), (quantised, exact))])
    if not model.config.num_classes:
        return F.cosine_similarity(exact, quantised, 0)
    return ((exact > 0) == (quantised > 0)).all() if model.multi_label else exact.argmax(0) == quantised.argmax(0)


def _matched_boxes(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> Tensor:
    from torchvision.ops import box_iou

    same = (box_iou(ours["boxes"], theirs["boxes"]) >= 0.5) & (ours["labels"][:, None] == theirs["labels"])
    return same.any(1)[ours["scores"] >= _CONFIDENT_SCORE]
