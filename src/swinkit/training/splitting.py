"""A run's splits: drawn when it starts, and taken from its folder when it resumes."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from swinkit import weights
from swinkit._errors import SwinkitError
from swinkit.data.samples import LabelledData
from swinkit.data.splits.division import TRAIN, VAL, Division
from swinkit.data.splits.seen import HELD_OUT, Memory, read_held_out
from swinkit.data.splits.training import HoldOut, divide
from swinkit.tasks.options import FlatOptions
from swinkit.training.processes import Processes
from swinkit.training.run_folder import Identity


def draw_split(data: LabelledData, options: FlatOptions, processes: Processes) -> tuple[Memory, Division]:
    """Also gives what the starting model has seen. Only the first process opens that and the images."""
    how, division = HoldOut(options.val_fraction, options.seed, options.folds, options.fold), Division.as_given(data)

    def draw() -> tuple[Memory, np.ndarray, np.ndarray | None]:
        memory = Memory() if options.scratch else Memory.of(*weights.provenance(options.model))
        drawn = divide(data, how, memory)
        return memory, drawn.sides, drawn.samples.contents

    memory, sides, contents = processes.run_on_main(draw)
    if len(sides) != len(division.samples):
        raise different_files(data.path)
    return memory, Division(replace(division.samples, contents=contents), division.given, sides)


def recorded_split(data: LabelledData, identity: Identity, run: Path, processes: Processes) -> Division:
    """The split that the run began with, whatever today's rules would make of its data."""
    division = Division.as_given(data)
    if identity.sides is not None:
        division.sides = np.frombuffer(identity.sides, np.uint8)
    elif "val" not in data.splits:
        held_out = processes.run_on_main(lambda: read_held_out(run / HELD_OUT))
        is_held = np.array([division.samples.name(index) in held_out for index in range(len(division.samples))])
        division.sides[is_held & (division.given == TRAIN)] = VAL
    if len(division.sides) != len(division.samples) or TRAIN not in division.sides:
        raise changed_data(data.path, identity, run)
    return division


def different_files(data: str) -> SwinkitError:
    return SwinkitError(f"The machines do not see the same files in {data}.")


def changed_data(data: str, identity: Identity, run: Path) -> SwinkitError:
    return SwinkitError(
        f"The files or labels in {data} are not those that {run} was started on, in {identity.data}. "
        f"To go on from its weights, start another run with --model {run}."
    )
