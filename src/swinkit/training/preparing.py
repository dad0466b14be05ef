"""A run's data, from its source to the task that trains on it."""

from pathlib import Path
from typing import Any, NamedTuple

from swinkit.data.splits.seen import Memory
from swinkit.data.splits.training import default_val_fraction
from swinkit.tasks import TASKS
from swinkit.tasks.options import FlatOptions
from swinkit.tasks.trainable import TrainingTask
from swinkit.training import defaults, splitting
from swinkit.training.processes import Processes
from swinkit.training.reading import read_run_data
from swinkit.training.run_folder import FORMAT_VERSION, Identity


class PreparedData(NamedTuple):
    options: FlatOptions  # with the task, and the defaults that building the model needs
    task: TrainingTask
    memory: Memory  # of the starting model
    identity: Identity  # its total_batch is not set yet
    holds_out: bool


def prepare_data(
    source: Any, options: FlatOptions, started_as: Identity | None, run: Path, processes: Processes
) -> PreparedData:
    """`started_as` is the saved identity of a run that resumes, whose data must not have changed."""
    name, data, location, reading = read_run_data(source, options, started_as)
    options = defaults.before_data(options.replace(task=name))
    if started_as:
        memory, division = Memory(), splitting.recorded_split(data, started_as, run, processes)
    else:
        memory, division = splitting.draw_split(data, options, processes)
    task = TASKS[name].training(division.apply(data))

    version = started_as.format_version if started_as else FORMAT_VERSION
    fingerprint = task.fingerprint(version)
    if started_as and started_as.fingerprint != fingerprint:
        raise splitting.changed_data(data.path, started_as, run)
    if len(set(processes.gather([fingerprint]))) > 1:
        raise splitting.different_files(data.path)
    options = options.with_defaults(val_fraction=None if options.folds else default_val_fraction(data))
    identity = Identity(version, location, fingerprint, 0, division.sides.tobytes(), reading)
    return PreparedData(options, task, memory, identity, division.holds_out)
