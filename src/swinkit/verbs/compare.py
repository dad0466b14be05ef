"""`swinkit.compare`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from swinkit._errors import UsageError, suggest
from swinkit._files import atomic_path, expand_home, refuse_existing
from swinkit._log import log
from swinkit.models.costs import model_costs
from swinkit.training import curves
from swinkit.training.run_folder import RunFolder, RunSummary
from swinkit.training.schedule import best_epoch, deciding_metric
from swinkit.weights import loading

Run = str | os.PathLike[str]

MAX_RUNS = 200
_PICTURES = (".png", ".svg", ".pdf")


def compare(
    runs: Run | Iterable[Run], *, metric: str | None = None, out: Run | None = None, overwrite: bool = False
) -> dict[str, Any]:
    """Each run's score, size and time. The result is the object that `compare --json` prints.

    `metric` defaults to the one that chose the first run's best epoch. `out` names a picture of all the runs' curves.
    """
    names = [os.fspath(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if not 1 <= len(names) <= MAX_RUNS:
        raise UsageError(f"compare takes from 1 to {MAX_RUNS} run folders, not {len(names):,}.")
    picture = None if out is None else Path(expand_home(out))
    if picture:
        if picture.suffix.lower() not in _PICTURES:
            raise UsageError(f"The curves go into a file whose name ends in one of {', '.join(_PICTURES)}, not {out}.")
        refuse_existing(picture, overwrite)

    records = {name: RunFolder(Path(expand_home(name)), resume=True, overwrite=False).summary() for name in names}
    metric = metric.lower() if metric else records[names[0]].options.metric
    rows = [_row(name, record, metric) for name, record in records.items()]
    if len({record.fingerprint for record in records.values()}) > 1:
        log.warning("These runs differ in their data, or in the images that their seeds held out for validation.")
    if picture:
        figure = curves.plot_runs({name: record.history for name, record in records.items()}, metric)
        with atomic_path(picture, overwrite) as draft:
            figure.savefig(draft, dpi=150)
    return {"metric": metric, "runs": rows, "plot": picture and str(picture)}


def _row(name: str, record: RunSummary, metric: str) -> dict[str, Any]:
    options, history = record.options, record.history
    known = [key.removeprefix("val_") for key in history[0] if key.startswith("val_") and key != "val_images"]
    if known and metric not in known:
        raise UsageError(
            f"{name} was trained to {options.task}, and has no {metric}.{suggest(metric, known)} "
            f"Its metrics are {', '.join(known)}."
        )
    best, checkpoint = best_epoch(history, options.metric), loading.read(Path(name), {})
    is_deciding = metric == deciding_metric(history[best - 1], options.metric)
    return {
        "run": name,
        "task": options.task,
        "model": options.model,
        "epochs": len(history),
        "best_epoch": best,
        "val": history[best - 1].get(f"val_{metric}"),
        "val_interval": history[best - 1].get("interval") if is_deciding else None,
        "test": record.test.get("metrics", {}).get(metric),
        "test_interval": record.test.get("intervals", {}).get(metric),
        **model_costs(checkpoint.config, checkpoint.preprocessing.size)[0]._asdict(),
        "seconds": round(sum(line["seconds"] for line in history), 2),
    }
