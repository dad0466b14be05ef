"""`swinkit.export`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from swinkit._errors import SwinkitError, UsageError
from swinkit._files import atomic_path, expand_home
from swinkit._log import log
from swinkit.inference import runtimes
from swinkit.inference.exported import Exported, is_onnx, metadata_of
from swinkit.inference.options import RunOptions
from swinkit.inference.runner import Model, Runner
from swinkit.optimizing import refuse_frozen
from swinkit.tasks import TASKS
from swinkit.verbs.overrides import check_overrides
from swinkit.weights.checkpoint import Checkpoint, prefix_errors

MAX_BYTES = 2 * 10**9  # of weights. One ONNX file holds 2 GiB
MAX_BATCH = 1024
_LOW_AGREEMENT = 0.9


def export(
    model: Model,
    out: str | os.PathLike[str],
    *,
    size: int | Sequence[int] | None = None,
    batch_size: int | None = None,
    fp16: bool = False,
    int8: bool = False,
    calibrate: str | os.PathLike[str] | None = None,
    range: Sequence[float] | None = None,
    bands: int | Sequence[int] | None = None,
    overwrite: bool = False,
    **overrides: Any,
) -> dict[str, Any]:
    """Write a model, or whatever `load` takes, as one ONNX file. The result is the object that `export --json` prints.

    The file takes any batch, height and width, unless `size` or `batch_size` fixes them. It is checked against the
    model in ONNX Runtime, and is not written if it fails. `int8` needs `calibrate`, a folder of typical images.
    """
    out = Path(expand_home(out))
    _check_options(model, out, batch_size, fp16, int8, calibrate)
    check_overrides(export, overrides)
    for name in ("onnx", "onnx_ir", "onnxruntime", "onnxscript"):
        runtimes.import_optional(name)
    from swinkit.exporting import calibration, graph, half, verify

    precision = "int8" if int8 else "fp16" if fp16 else "fp32"
    with atomic_path(out, overwrite) as draft:
        runner = Runner(model, RunOptions("cpu", "fp32"), size=size, range=range, bands=bands, overrides=overrides)
        checkpoint = _checkpoint(runner)
        rules, images = TASKS[runner.model.task].export, None
        if calibrate is not None:
            images = calibration.Calibration(Path(expand_home(calibrate)), rules, runner.loader, size is not None)

        def write(made: Any, path: Path, precision: str) -> list[dict[str, Any]]:
            graph.save(made, path, metadata_of(checkpoint), rules.constants(runner.model))
            return verify.check(runner.model, path, precision)

        log.info("Building the graph and checking it against PyTorch.")
        fixed = None if size is None else checkpoint.preprocessing.size
        made = graph.trace(checkpoint.to_model(), fixed, batch_size, convolve=bool(fixed) and precision == "fp32")
        exact = draft if precision == "fp32" else draft.with_name(f"fp32-{draft.name[-64:]}")
        checks, comparison = write(made, exact, "fp32"), None
        if fp16:
            half.to_half(made)
            checks = write(made, draft, precision)
        elif images is not None:
            from swinkit.exporting.int8 import quantise

            (scratch := draft.with_name("calibration")).mkdir()
            checks = write(quantise(made, lambda: images.inputs(batch_size or 1), scratch), draft, precision)
            comparison = images.compare(Exported(exact, device="cpu"), Exported(draft, device="cpu"))
            comparison["float_bytes"] = exact.stat().st_size
            _warn_if_int8_is_poor(comparison)
        report = {"path": str(out), "task": runner.model.task, "precision": precision, "bytes": draft.stat().st_size}
    return report | {"size": fixed and list(fixed), "batch_size": batch_size, "checks": checks, "int8": comparison}


def _check_options(model: Model, out: Path, batch_size: int | None, fp16: bool, int8: bool, calibrate: object) -> None:
    refuse_frozen(model, "export")
    if is_onnx(model):
        name = model.source if isinstance(model, Exported) else model
        raise UsageError(f"{name} is exported already. Give the model that it was exported from.")
    if not is_onnx(out):
        raise UsageError(f"An export is one file whose name ends in .onnx, such as model.onnx, not {out}.")
    if batch_size is not None and not (type(batch_size) is int and 1 <= batch_size <= MAX_BATCH):
        raise UsageError(f"batch_size must be from 1 to {MAX_BATCH:,}, not {batch_size!r}.")
    if fp16 and int8:
        raise UsageError("Give --fp16 or --int8, not both.")
    if int8 != (calibrate is not None):
        raise UsageError("--int8 and --calibrate DIR go together. DIR is a folder of images like those it will see.")


def _checkpoint(runner: Runner) -> Checkpoint:
    if (weight := sum(4 * tensor.numel() for tensor in runner.model.parameters())) > MAX_BYTES:
        raise SwinkitError(f"The model's weights take {weight / 1e9:.1f} GB, and one ONNX file holds at most 2 GB.")
    with prefix_errors("Cannot export the model"):
        return replace(Checkpoint.from_model(runner.model), preprocessing=runner.loader.preprocessing)


def _warn_if_int8_is_poor(comparison: dict[str, Any]) -> None:
    if comparison["seconds"] > 0.95 * comparison["float_seconds"]:
        log.warning("INT8 is no faster than float on this machine. It may be on a GPU, or on another processor.")
    if comparison["agreement"] is not None and comparison["agreement"] < _LOW_AGREEMENT:
        log.warning("INT8 changes many of the model's answers. Score the file with `swinkit eval` before you use it.")
