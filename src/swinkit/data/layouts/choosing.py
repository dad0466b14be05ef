"""The one place that decides how a data set is read, from the evidence that the layouts report."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from swinkit._errors import SwinkitError, UsageError, suggest
from swinkit._files import expand_home
from swinkit._log import log
from swinkit.data.files import report_os_errors
from swinkit.data.layouts import LAYOUTS
from swinkit.data.layouts.agreement import best_of_agreeing
from swinkit.data.layouts.evidence import Evidence, Strength
from swinkit.data.layouts.unused import may_be_the_labels, unused_files
from swinkit.data.options import DataOptions, flag
from swinkit.data.patients import with_patient_groups
from swinkit.data.samples import LabelledData
from swinkit.data.survey import Survey

RELEASED = {"released": True}  # stands in for `Reading.record` in a run from version 0.1, which saved none
_RELEASED_LAYOUTS = {"classify": ("folders", "table"), "segment": ("masks",), "detect": ("coco", "voc", "yolo")}
_FOLDER_OPTIONS = ("images", "masks")
_HOW_TO_LAY_OUT = (
    "Put each class in a folder of its own, or give a table of images and labels (--label-column NAME), "
    "images with masks (--images DIR --masks DIR), or the files that a labelling tool exports. "
    "--layout folders takes folders for classes, whatever their names."
)


class _Found(NamedTuple):
    layout: str
    evidence: Evidence


@dataclass(frozen=True)
class Reading:
    """The chosen way to read a data set."""

    survey: Survey
    parts: Sequence[_Found]  # each gives other splits
    unused: Sequence[str] = ()  # what looks like labels and is not read

    @property
    def task(self) -> str:
        return self.parts[0].evidence.task

    @property
    def layouts(self) -> list[str]:
        return list(dict.fromkeys(part.layout for part in self.parts))

    @property
    def summary(self) -> str:
        return " and ".join(part.evidence.summary for part in self.parts)

    def read(self) -> LabelledData:
        """Say what was chosen, and list the images with their labels."""
        log.info(f"The labels are read from {self.summary}, to {self.task}.")
        for what in self.unused:
            log.warning(f"Not used: {what}.")
        parts = [part.evidence for part in self.parts]
        with report_os_errors(self.survey.path):
            data = parts[0].read(self.survey, parts)
        return data if self.survey.options.group_column else with_patient_groups(data)

    def record(self) -> dict[str, Any]:
        """JSON from which `choose_layout` makes the same choice again, whatever has since appeared beside the data."""
        if self.survey.as_released:
            return RELEASED
        parts = [
            {"layout": layout, "file": _file_of(evidence, self.survey), "options": self._options_of(evidence)}
            for layout, evidence in self.parts
        ]
        return {"task": self.task, "parts": parts}

    def _options_of(self, evidence: Evidence) -> dict[str, Any]:
        """A folder is recorded only if the user named it: relative to the data if inside it, and else absolute."""
        options, data = {**evidence.options}, Path(self.survey.path).absolute()
        for name in _FOLDER_OPTIONS:
            options.pop(name, None)
            if (written := getattr(self.survey.options, name)) and (folder := self.survey.locate_folder(written)):
                folder, base = folder.absolute(), data if self.survey.is_folder else data.parent
                options[name] = str(folder.relative_to(base) if folder.is_relative_to(base) else folder)
        return options


def read_data(
    path: str | os.PathLike[str], task: str | None = None, options: DataOptions | None = None, **more: Any
) -> Any:
    """Choose a layout and read it. The result is the task's subclass of LabelledData."""
    return choose_layout(path, task, options, **more).read()


def choose_layout(
    path: str | os.PathLike[str],
    task: str | None = None,
    options: DataOptions | None = None,
    *,
    record: Mapping[str, Any] | None = None,
    model_classes: Any = None,
    whole_scenes: bool = False,
) -> Reading:
    """The reading with the strongest evidence, or the one that `record` names. A tie is refused."""
    path, options = expand_home(path), options or DataOptions()
    if options.layout and options.layout not in LAYOUTS:
        known = ", ".join(LAYOUTS)
        raise UsageError(f"layout must be one of {known}, not {options.layout!r}.{suggest(options.layout, LAYOUTS)}")
    if not os.path.exists(path):  # noqa: PTH110 (unlike Path.exists, it never raises)
        raise SwinkitError(f"{path} does not exist.")
    survey = Survey(
        path, task, options, as_released=record == RELEASED, model_classes=model_classes, whole_scenes=whole_scenes
    )
    with report_os_errors(path):
        if survey.is_folder:
            os.scandir(path).close()
        reading = _choose(survey) if record is None else _as_recorded(survey, record)
    if options.ignore_index is not None and reading.task != "segment":
        raise UsageError(f"ignore_index is for --task segment, and {path} is read to {reading.task}.")
    return reading


def _choose(survey: Survey) -> Reading:
    found, errors = [], []
    for layout, find in LAYOUTS.items():
        try:
            found += [_Found(layout, evidence) for evidence in find(survey)]
        except SwinkitError as error:
            if survey.options.layout in (None, layout):
                errors.append(error)
    fitting = [each for each in found if _is_asked_for(each, survey)]
    if errors and all(each.evidence.strength == Strength.WEAK for each in fitting):
        raise errors[0]
    if not fitting:
        _refuse_for_lack_of_labels(survey, found)

    parts: list[_Found] = []
    while fitting:
        parts.append(best := _strongest(survey, fitting))
        fitting = [each for each in fitting if _gives_other_splits(each.evidence, best.evidence)]
    unused = _unused(survey, found, parts)
    is_asked_for = survey.options.layout or survey.task
    if errors and not is_asked_for and not any({"train", "all"} & set(part.evidence.splits) for part in parts):
        raise errors[0]
    if any(map(may_be_the_labels, unused)) and parts[0].evidence.strength == Strength.WEAK and not is_asked_for:
        raise UsageError(
            f"{survey.path} has labels that could not be read or matched to its images: {'; '.join(unused)}. "
            f"To read {parts[0].evidence.summary} instead, give --layout {parts[0].layout}."
        )
    return Reading(survey, parts, unused)


def _is_asked_for(found: _Found, survey: Survey) -> bool:
    return (
        survey.task in (None, found.evidence.task)
        and survey.options.layout in (None, found.layout)
        and not _ignored_options(found.evidence, survey)
    )


def _ignored_options(evidence: Evidence, survey: Survey) -> list[str]:
    groups = ["group_column"] * (str(survey.options.group_column).lower() == "none")  # turns off DICOM's too
    return [name for name in survey.options.given() if name not in ("layout", "ignore_index", *evidence.takes, *groups)]


def _gives_other_splits(one: Evidence, other: Evidence) -> bool:
    are_apart = "all" not in (*one.splits, *other.splits) and set(one.splits).isdisjoint(other.splits)
    return are_apart and (one.task, one.read) == (other.task, other.read)


def _strongest(survey: Survey, found: Sequence[_Found]) -> _Found:
    first = max(found, key=lambda each: (each.evidence.strength, not {"train", "all"}.isdisjoint(each.evidence.splits)))
    tied = [
        each
        for each in found
        if each.evidence.strength == first.evidence.strength and not _gives_other_splits(each.evidence, first.evidence)
    ]
    if len(tied) == 1:
        return first
    if (index := best_of_agreeing(survey, [each.evidence for each in tied])) is not None:
        return tied[index]
    lines = [f"  {_selector(each, tied)}: {each.evidence.summary}, to {each.evidence.task}" for each in tied]
    raise UsageError("\n".join([f"{survey.path} can be read in {len(tied)} ways. Choose one:", *lines]))


def _selector(found: _Found, among: Sequence[_Found]) -> str:
    """What a user types to get this reading and none of the others."""
    evidence, words = found.evidence, []
    rivals = [each for each in among if each is not found]
    if any(each.evidence.task != evidence.task for each in rivals):
        words.append(f"--task {evidence.task}")
    rivals = [each for each in rivals if each.evidence.task == evidence.task]
    if any(each.layout != found.layout for each in rivals):
        words.append(f"--layout {found.layout}")
    rivals = [each for each in rivals if each.layout == found.layout]
    for name, value in evidence.options.items():
        if name in _FOLDER_OPTIONS and any(each.evidence.options.get(name) != value for each in rivals):
            words.append(f"{flag(name)} {shlex.quote(str(value))}")
            rivals = [each for each in rivals if each.evidence.options.get(name) == value]
    return f"{shlex.quote(str(evidence.files[0]))} as the data" if rivals and evidence.files else " ".join(words)


def _unused(survey: Survey, found: Sequence[_Found], parts: Sequence[_Found]) -> list[str]:
    """The other readings, and then the files that look like labels and that no layout could read."""
    unused, seen = [], {file for part in parts for file in part.evidence.files}
    for other in found:
        files = other.evidence.files
        has_own_files = not seen.issuperset(files) and seen.isdisjoint(files[0].parents)
        if has_own_files and other.evidence.strength > Strength.WEAK:
            unused.append(f"{other.evidence.summary} (to use that, give {_selector(other, [other, *parts])})")
            seen.update(other.evidence.files)
    return unused + unused_files(survey, seen)


def _refuse_for_lack_of_labels(survey: Survey, found: Sequence[_Found]) -> NoReturn:
    path, options = survey.path, survey.options
    for layout, evidence in found:
        if survey.task in (None, evidence.task) and options.layout in (None, layout):
            ignored = " and ".join(map(flag, _ignored_options(evidence, survey)))
            raise UsageError(f"{path} holds {evidence.summary}, for which {ignored} does nothing.")
    wanted = f" to {survey.task}" * bool(survey.task) + f" in the layout {options.layout}" * bool(options.layout)
    others = [f"{evidence.summary}, to {evidence.task}" for _, evidence in found]
    if others:
        raise SwinkitError(f"{path} holds no labels{wanted}. It has {'; '.join(others)}.")
    unread = unused_files(survey, set())
    cause = f" These could not be read or matched to its images: {'; '.join(unread)}." if unread else ""
    raise SwinkitError(f"{path} has no class folders, and no other labels{wanted}.{cause} {_HOW_TO_LAY_OUT}")


def _file_of(evidence: Evidence, survey: Survey) -> str:
    """The reading's first file, relative to the data. It tells apart two readings of one layout."""
    return Path(os.path.relpath(evidence.files[0], survey.path)).as_posix() if evidence.files else ""


def _as_recorded(survey: Survey, record: Mapping[str, Any]) -> Reading:
    if survey.as_released:
        parts = [next(_find_all(survey, _RELEASED_LAYOUTS[str(survey.task)]), None)]
    else:
        parts, asked = [], survey.options.given()
        for part in record["parts"]:
            options = DataOptions.parse({**asked, **part["options"], "layout": part["layout"]})
            survey = replace(survey, task=record["task"], options=options)
            found = list(_find_all(survey, [part["layout"]] if part["layout"] in LAYOUTS else []))
            parts.append(max(found, key=lambda each: _file_of(each.evidence, survey) == part["file"], default=None))
    if None in parts:
        raise SwinkitError(f"{survey.path} no longer holds the labels that the run was started on.")
    return Reading(survey, list(filter(None, parts)))


def _find_all(survey: Survey, layouts: Sequence[str]) -> Iterator[_Found]:
    return (_Found(name, each) for name in layouts for each in LAYOUTS[name](survey) if each.task == survey.task)
