"""One run of `swinkit.train`, scored at its last epoch."""

import shutil
from pathlib import Path
from typing import Any

from plan import ABLATIONS, BIAS_TABLE_RATE, EXPERIMENTS, SMALL_SWIN, Run

import swinkit


def copy_with_val_as_test(source: Path, target: Path) -> None:
    """`train` then draws its validation images from the training ones, and the data's own choose nothing."""
    if target.exists():
        return
    draft = target.with_suffix(".partial")
    for file in source.rglob("*.*"):
        parts = [Path(part) for part in file.relative_to(source).parts]
        copy = draft.joinpath(*(part.with_stem("test") if part.stem == "val" else part for part in parts))
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    draft.rename(target)


def fine_tune(run: Run, weights: str, data: Path, folder: Path, given: dict[str, Any]) -> dict[str, Any]:
    """`given` are the options from the command line."""
    experiment = EXPERIMENTS[run.experiment]
    options = experiment.options | {"model": weights, "lr": run.rate, "seed": run.seed} | given
    if run.model in ABLATIONS:
        options["model"] = swinkit.create("swin_t", **SMALL_SWIN, **ABLATIONS[run.model])
        if options["model"].config.position == "relative":
            options["bias_table_lr"] = BIAS_TABLE_RATE
    result = swinkit.train(data, folder, resume=True, **options)
    scores = result.test_metrics
    if result.best_epoch < len(result.history):  # those are an earlier epoch's
        scores = swinkit.evaluate(folder / "last", data, split="test", device=given.get("device"))
    return {
        "held_out": result.history[-1][f"val_{experiment.metric}"],
        "score": scores[experiment.metric],
        "steps": result.history[-1]["step"],
        "skipped_steps": sum(epoch["skipped_steps"] for epoch in result.history),
        "losses": [epoch["loss"] for epoch in result.history],
        "seconds": round(sum(epoch["seconds"] for epoch in result.history)),
        "parameters": sum(parameter.numel() for parameter in swinkit.load(folder / "last").parameters()),
    }
