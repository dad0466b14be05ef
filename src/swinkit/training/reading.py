"""A run's data: files in one of the layouts, or a dataset passed in Python."""

import os
from typing import Any, NamedTuple

from swinkit._errors import UsageError
from swinkit.data.items import read_items
from swinkit.data.layouts.choosing import RELEASED, choose_layout
from swinkit.data.options import DataOptions, data_path
from swinkit.data.samples import LabelledData
from swinkit.tasks import task_named
from swinkit.tasks.options import FlatOptions
from swinkit.training.defaults import check_task
from swinkit.training.run_folder import Identity

_FROM_PYTHON = {"dataset": True}


class RunData(NamedTuple):
    task: str
    data: LabelledData
    location: str  # its full path
    reading: dict[str, Any]  # how it was read, so that resuming can read it in the same way


def read_run_data(source: Any, options: FlatOptions, started_as: Identity | None) -> RunData:
    if options.task:
        check_task(options, task_named(options.task))
    record = (started_as.reading or RELEASED) if started_as else None
    data_options, is_in_files = DataOptions.parse(options.given()), isinstance(source, str | os.PathLike | None)
    if record and is_in_files == (record == _FROM_PYTHON):
        raise UsageError(f"The run was started on {started_as and started_as.data}, and resumes only on the same data.")
    if not is_in_files:
        return _read_dataset(source, options, data_options)
    path = data_path(source, data_options)
    reading = choose_layout(path, options.task, data_options, record=record)
    check_task(options, task_named(reading.task))
    return RunData(reading.task, reading.read(), os.path.realpath(path), reading.record())


def _read_dataset(dataset: Any, options: FlatOptions, data_options: DataOptions) -> RunData:
    if options.task not in (None, "classify"):
        raise UsageError(f"A dataset passed in Python trains a classifier. To {options.task}, give the data's files.")
    for name in data_options.given():
        raise UsageError(f"{name} does nothing with a dataset passed in Python.")
    check_task(options, task_named("classify"))
    data = read_items(dataset, keep_values=options.range is not None)
    return RunData("classify", data, data.path, _FROM_PYTHON)
