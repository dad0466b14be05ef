"""What is compared: the experiments, their options, and the runs that they make."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

SEEDS = (0, 1)


@dataclass(frozen=True)
class Experiment:
    folder: str  # of its data set
    metric: str
    rates: dict[str, tuple[float, ...]]  # the learning rates to try, for each model
    options: dict[str, Any] = field(default_factory=dict)  # of `swinkit.train`; with none, it is a linear probe
    per_class: int | None = None  # training images


class Run(NamedTuple):
    experiment: str
    model: str
    rate: float
    seed: int

    @property
    def name(self) -> str:
        return f"{self.experiment}_{self.model}_lr{self.rate:g}_seed{self.seed}"

    def file_in(self, results: Path) -> Path:
        return results / f"{self.name}.json"


# Each pair lies either side of the rate that is usual for that backbone.
_FINE_TUNING = {"swin_t": (5e-5, 2e-4), "resnet50": (5e-5, 2e-4), "dinov2_s": (1e-5, 4e-5)}
_PROBING = dict.fromkeys(("swin_t", "resnet50", "dinov2_s", "vit_b16"), (1e-3, 1e-2))

# Every option whose default depends on the device or the model is set, so that all runs get the same.
_SHARED = {"freeze": 0, "drop_path": 0.0, "rand_augment": 5.0}
_CAMVID = _SHARED | {"ignore_index": 11, "resize": 0, "scales": (0.75, 1.5), "batch_size": 4, "head_lr": 3e-3}

# Its last stage has a stride of 16, so a crop of 336 x 448 holds 3 x 4 of its windows.
SMALL_SWIN = {"width": 32, "depths": (2, 2, 4), "heads": (1, 2, 4), "window": 7, "init": "fan_in"}
ABLATIONS: dict[str, dict[str, Any]] = {
    "baseline": {},
    "no-shift": {"shift": False},
    "absolute-positions": {"position": "absolute"},
    "no-positions": {"position": "none"},
}
BIAS_TABLE_RATE = 0.02  # at the other weights' rate, the tables would stay near zero in so short a run

EXPERIMENTS = {
    "ants-bees-10": Experiment("ants-bees", "top1", _PROBING, per_class=10),
    "ants-bees": Experiment("ants-bees", "top1", _PROBING),
    "camvid": Experiment(
        "camvid", "miou", _FINE_TUNING, _CAMVID | {"size": 224, "head_width": 64, "epochs": 1, "val_fraction": 0.1}
    ),
    "bccd": Experiment(
        "bccd",
        "box_ap",
        {name: _FINE_TUNING[name] for name in ("swin_t", "resnet50")},
        _SHARED
        | {"head": "atss", "size": (256, 352), "crop_scale": 0.7, "scales": (0.8, 1.2), "head_lr": 1e-3}
        | {"batch_size": 2, "epochs": 3, "val_fraction": 0.15},
    ),
    "ablations": Experiment(
        "camvid",
        "miou",
        dict.fromkeys(ABLATIONS, (3e-3,)),
        _CAMVID
        | {"scratch": True, "optimizer": "muon", "size": (336, 448), "head_width": 32}
        | {"epochs": 10, "val_fraction": 0.05},
    ),
}


def read_result(run: Run, results: Path) -> dict[str, Any] | None:
    file = run.file_in(results)
    return json.loads(file.read_text(encoding="utf-8")) if file.exists() else None


def trials(experiment: str, model: str) -> list[Run]:
    """The first seed tries each rate."""
    return [Run(experiment, model, rate, SEEDS[0]) for rate in EXPERIMENTS[experiment].rates[model]]


def reported_runs(experiment: str, model: str, results: Path) -> list[Run]:
    """Every seed at the rate that did best on the held-out images, or the lower of equals. Empty until then."""
    tried = {run: read_result(run, results) for run in trials(experiment, model)}
    if None in tried.values():
        return []
    best = max(tried, key=lambda run: tried[run]["held_out"])
    return [best._replace(seed=seed) for seed in SEEDS]
