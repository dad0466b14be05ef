"""Checking a file against the model that it was made from."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from swinkit._errors import SwinkitError
from swinkit.inference.exported import Exported
from swinkit.tasks import TASKS

# The error that is allowed, as a share of the largest output. INT8 is judged on real images, so here it need only run.
TOLERANCES = {"fp32": 1e-3, "fp16": 5e-2, "int8": math.inf}


def check(model: Any, path: Path, precision: str) -> list[dict[str, Any]]:
    """Run both on noise of several shapes, and give each one's error, or raise."""
    rules = TASKS[model.task].export
    exported = Exported(path, device="cpu")
    generator, rows = torch.Generator().manual_seed(0), []
    for batch, height, width in _shapes(exported):
        x = torch.randn(batch, exported.config.in_channels, height, width, generator=generator)
        with torch.no_grad():
            expected = rules.reference(model, x)
        if not all(each.isfinite().all() for each in _tensors(expected)):
            raise SwinkitError("The model's own output is not finite, so nothing was written. Check its weights.")
        actual = exported(x, **rules.verify_with)
        if not all(each.isfinite().all() for each in _tensors(actual)):
            error, limit = math.inf, 0.0
        else:
            error, scale = rules.error(expected, actual, precision)
            limit = TOLERANCES[precision] * scale
        if error > limit or math.isinf(error):
            fault = f"its error is {error:.2g}, and {limit:.2g} is allowed" if error < math.inf else "it is not finite"
            raise SwinkitError(
                f"The export failed its check, so nothing was written: at {height}x{width}, batch {batch}, {fault}."
                + ("" if precision == "fp32" else f" Export it without --{precision}.")
            )
        rows.append({"size": [height, width], "batch": batch, "error": error})
    return rows


def _shapes(exported: Exported) -> Iterator[tuple[int, int, int]]:
    """The model's own size; odd sides, which pad; and a strip so thin that one window covers its height."""
    height, width = exported.preprocessing.size
    shapes = [(1, height, width), (2, min(height, 320) * 2 // 3 | 1, min(width, 320) * 5 // 4 | 1), (3, 19, 150)]
    if exported.fixed_size:
        shapes = [(batch, *exported.fixed_size) for batch in (1, 2)]
    yield from dict.fromkeys((exported.fixed_batch or batch, rows, columns) for batch, rows, columns in shapes)


def _tensors(output: Tensor | list[dict[str, Tensor]]) -> list[Tensor]:
    return [output] if isinstance(output, Tensor) else [values for found in output for values in found.values()]
