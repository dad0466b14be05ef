"""The tables and the picture of docs/experiments.md: `python recipes/comparison/report.py OUT/results scores.png`.

Each model is timed on this machine, on one thread.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from plan import ABLATIONS, EXPERIMENTS, SMALL_SWIN, read_result, reported_runs

import swinkit

# The light ATSS that `train` builds for a small data set.
LIGHT_ATSS = {"head_width": 96, "norm": True, "max_stride": 64, "box_convs": 3, "iou_scores": True, "vote_iou": 0.6}


class Row(NamedTuple):
    model: str
    rate: float
    scores: list[float]  # in percent, for each seed
    parameters: int
    multiply_adds: int
    seconds: float  # for one image: the least, since other work on the machine only adds to it


def read_results(folder: Path) -> dict[tuple[str, str], list[dict]]:
    """The runs to report for each experiment and model, where all of them have finished."""
    chosen = {}
    for name, experiment in EXPERIMENTS.items():
        for model in experiment.rates:
            results = [read_result(run, folder) for run in reported_runs(name, model, folder)]
            if results and None not in results:
                chosen[name, model] = results
    return chosen


def fresh_model(experiment: str, name: str) -> torch.nn.Module:
    """As its runs build it, at the size that they train on."""
    options = EXPERIMENTS[experiment].options
    if not options:
        return swinkit.create(name, num_classes=2)
    if options.get("head") == "atss":
        return swinkit.create("atss_swin_t", backbone=name, num_classes=3, size=options["size"], **LIGHT_ATSS)
    backbone = SMALL_SWIN | ABLATIONS[name] if name in ABLATIONS else {"backbone": name}
    head = {"head_width": options["head_width"], "auxiliary_width": options["head_width"]}
    return swinkit.create("upernet_swin_t", num_classes=11, size=options["size"], **backbone, **head)


@torch.no_grad()
def describe(experiment: str, name: str, runs: list[dict]) -> Row:
    model = fresh_model(experiment, name).eval()
    info = swinkit.info(model)
    assert runs[0].get("parameters") in (None, info["parameters"]), f"{name} is not the model that was trained"
    fast, x, seconds = swinkit.optimize(model, "fp32"), torch.randn(1, 3, *info["size"]), []
    for _ in range(15):
        start = time.process_time()
        fast(x)
        seconds.append(time.process_time() - start)
    scores = [100 * run["score"] for run in runs]
    return Row(name, runs[0]["rate"], scores, info["parameters"], info["multiply_adds"], min(seconds))


def print_table(experiment: str, rows: list[Row]) -> None:
    print(f"\n{experiment}: {EXPERIMENTS[experiment].metric}, %\n")
    print("| Model | Rate | Mean | Seeds | Parameters | Multiply-adds | Time |")
    print("|---" * 7 + "|")
    for row in rows:
        cells = row.model, f"{row.rate:g}", f"{mean(row.scores):.1f}", ", ".join(f"{each:.1f}" for each in row.scores)
        costs = f"{row.parameters / 1e6:.1f} M", f"{row.multiply_adds / 1e9:.1f} G", f"{row.seconds * 1e3:.0f} ms"
        print(f"| {' | '.join((*cells, *costs))} |")


def draw(tables: dict[str, list[Row]], out: Path) -> None:
    figure = Figure(figsize=(3.4 * len(tables), 3.4), layout="constrained")
    models = list(dict.fromkeys(row.model for rows in tables.values() for row in rows))
    handles = {}
    for axes, (experiment, rows) in zip(figure.subplots(1, len(tables), squeeze=False)[0], tables.items(), strict=True):
        for row in rows:
            middle, style = mean(row.scores), {"fmt": "o", "capsize": 4, "color": f"C{models.index(row.model)}"}
            handles[row.model] = axes.errorbar(row.seconds * 1e3, middle, max(row.scores) - middle, **style)
        longest = max(row.seconds for row in rows) * 1e3
        axes.set(title=experiment, ylabel=f"{EXPERIMENTS[experiment].metric}, %", xlim=(0, 1.15 * longest))
        axes.set_xlabel("ms an image, on one thread")
        axes.grid(alpha=0.3)
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=len(handles), frameon=False)
    figure.savefig(out, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    tables = defaultdict(list)
    for (experiment, name), runs in read_results(arguments.results).items():
        tables[experiment].append(describe(experiment, name, runs))
    if not tables:
        parser.error(f"{arguments.results} holds no finished runs")
    for experiment, rows in tables.items():
        print_table(experiment, rows)
    draw({name: rows for name, rows in tables.items() if name != "ablations"} or tables, arguments.picture)


if __name__ == "__main__":
    main()
