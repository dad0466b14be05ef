"""Compare backbones, and ablate Swin, as docs/experiments.md describes: `python recipes/comparison/run.py DATA OUT`.

DATA holds the folders ants-bees, camvid and bccd. It all takes about five processor-hours, and 8 GB of disk.
Each run writes OUT/results/NAME.json. Finished runs are skipped, and an interrupted one resumes.
"""

import argparse
import json
import logging
import os
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import torch
from fine_tuning import copy_with_val_as_test, fine_tune
from plan import EXPERIMENTS, Run, reported_runs, trials
from probing import probe


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--experiments", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    models = sorted({model for experiment in EXPERIMENTS.values() for model in experiment.rates})
    parser.add_argument("--models", nargs="+", choices=models, default=models, help="backbones, or ablations")
    parser.add_argument("--weights", nargs="+", default=[], metavar="MODEL=FOLDER", help="in place of a download")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    parser.add_argument("--workers", type=int, default=0, help="processes that read images, for each run")
    parser.add_argument("--epochs", type=int, help="in place of each experiment's own")
    return parser.parse_args()


def execute(run: Run, arguments: argparse.Namespace) -> float:
    out, experiment = arguments.out, EXPERIMENTS[run.experiment]
    if arguments.jobs > 1:
        torch.set_num_threads(max((os.cpu_count() or 1) // arguments.jobs, 1) if arguments.device == "cpu" else 1)
        logging.getLogger("swinkit").setLevel("WARNING")
    weights = dict(pair.split("=", 1) for pair in arguments.weights).get(run.model, run.model)
    data = out / "data" / experiment.folder
    if experiment.options:
        given = {"device": arguments.device, "workers": arguments.workers}
        given |= {"epochs": arguments.epochs} if arguments.epochs else {}
        result = fine_tune(run, weights, data, out / "runs" / run.name, given)
    else:
        result = probe(run, weights, data, out / "embeddings", arguments.device)
    record = run._asdict() | {"device": arguments.device} | result
    file = run.file_in(out / "results")
    draft = file.with_suffix(".partial")
    draft.write_text(json.dumps(record) + "\n", encoding="utf-8")
    draft.replace(file)
    return result["score"]


def execute_all(runs: list[Run], arguments: argparse.Namespace) -> int:
    """Returns the number that failed."""
    failures = 0
    with ProcessPoolExecutor(arguments.jobs) as pool:
        left = [run for run in runs if not run.file_in(arguments.out / "results").exists()]
        names = {pool.submit(execute, run, arguments): run.name for run in left}
        for future in as_completed(names):
            error = future.exception()
            failures += error is not None
            print(f"{names[future]}: {f'failed: {error!r}' if error else f'{future.result():.4f}'}", flush=True)
    return failures


def main() -> None:
    arguments = parse_arguments()
    pairs = [(name, model) for name in arguments.experiments for model in EXPERIMENTS[name].rates]
    pairs = [(name, model) for name, model in pairs if model in arguments.models]
    for folder in {EXPERIMENTS[name].folder for name, _ in pairs}:
        if not (arguments.data / folder).is_dir():
            sys.exit(f"There is no folder {arguments.data / folder}.")
        copy_with_val_as_test(arguments.data / folder, arguments.out / "data" / folder)
    results = arguments.out / "results"
    results.mkdir(parents=True, exist_ok=True)

    failures = execute_all([run for pair in pairs for run in trials(*pair)], arguments)
    failures += execute_all([run for pair in pairs for run in reported_runs(*pair, results)], arguments)
    if failures:
        sys.exit(f"{failures} runs failed.")


if __name__ == "__main__":
    main()
