"""The images that INT8 is calibrated on, and how a quantised file compares with the float one on others."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from swinkit._errors import SwinkitError, UsageError
from swinkit._log import log
from swinkit._numbers import evenly_spaced
from swinkit._progress import with_progress
from swinkit.data.files import walk
from swinkit.data.images import UnreadableImage
from swinkit.data.preprocess import ImageLoader
from swinkit.inference.exported import Exported
from swinkit.tasks.exportable import ExportRules

MAX_IMAGES = 200
_HELD_OUT = 4  # one image in this many is kept for the comparison
_MAX_ERROR = 0.7  # relative to the outputs' RMS. A file with more is refused


class Calibration:
    """An evenly spread sample of a folder's images, each read as `predict` would read it for this task."""

    def __init__(self, folder: Path, rules: ExportRules, loader: ImageLoader, fixed: bool) -> None:
        if not folder.is_dir():
            raise UsageError(f"calibrate takes a folder of images, and {folder} is not a folder.")
        self.rules, self.loader, self.fixed = rules, loader, fixed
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
        x, (height, width) = self.rules.unlabelled_input(self.loader, path, self.fixed), self.loader.preprocessing.size
        return (F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) if self.fixed else x)[None]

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
            agreed = self.rules.agreement(exact, *outputs)
            same, total = same + float(agreed.sum()), total + agreed.numel()
            if isinstance(outputs[0], Tensor):  # only outputs of a fixed shape can be subtracted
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
