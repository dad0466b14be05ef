"""A run of `predict` or `embed` over many files, which can be stopped, resumed and shared among processes.

Results go to a journal as they come. The tables and other files that cover all of them are written from it at the end,
in input order, so a writer need know nothing of resuming or of processes.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from itertools import groupby, islice
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from swinkit._errors import SwinkitError, UsageError
from swinkit._files import (
    check_folder,
    expand_home,
    is_pipe_or_device,
    refuse_existing,
    remove_drafts,
    shorten_name,
    write_errors,
)
from swinkit._log import log
from swinkit.data.images import name_of
from swinkit.data.stream import Images, Input, expand
from swinkit.inference.journal import Journal, key_of, open_journal
from swinkit.inference.sharing import Compute, Team
from swinkit.inference.streams import Stream

R = TypeVar("R")

_SUFFIX = ".partial.jsonl"


@dataclass(frozen=True)
class Work(Generic[R]):
    compute: Compute[R]  # gives one result for each input, in order
    result_type: type[R]  # a dataclass with `path` and `error`
    batch_size: int  # the inputs that `compute` runs together
    settings: Callable[[], Mapping[str, Any]]  # all that the results depend on, apart from the inputs
    write: Callable[[Iterable[R]], None]  # takes all the results at the end, and may go over them more than once


class Job:
    """Checks the destinations when it is made, so that a mistake shows before a model is loaded.

    `files` are those that are written at the end, by the name of their option. `folder` takes each image's own files.
    """

    def __init__(
        self, files: Mapping[str, Path | None], folder: Path | None, *, overwrite: bool, resume: bool, distributed: bool
    ) -> None:
        self._files, self._folder = {name: path for name, path in files.items() if path}, folder
        self._outputs = self._files | ({"out": folder} if folder else {})
        self.team = Team(distributed)
        self._journal_path, self._resumes = self.team.on_main(lambda: self._check(overwrite, resume))
        self.overwrite = overwrite or self._resumes  # a resumed run may replace the stopped run's files

    def stream(
        self, work: Work[R], images: Images, description: str, lines: Callable[[R], list[str]] = lambda result: []
    ) -> Stream[R]:
        """Each image's result, a stopped run's included. Processes other than the first get none."""
        inputs = expand(images, self._folder)
        is_eager = bool(self._outputs) or self.team.count > 1
        results = self._run(work, images, inputs) if is_eager else work.compute(inputs)
        return Stream(results, images if self.team.is_main else None, description, is_eager, self._folder, lines)

    def _run(self, work: Work[R], images: Images, inputs: Iterable[Input]) -> Iterator[R]:
        settings = work.settings()
        if not self.team.agree(settings):
            raise UsageError("The processes were given different models or options.")
        if not self.team.is_main:
            self.team.follow(work.compute)
            return
        if self._resumes or self.team.count > 1:
            inputs = map(_require_file, inputs)
        with self.team.lead(work.compute, work.batch_size) as compute:
            if not self._outputs:
                yield from compute(inputs)
                return
            with open_journal(self._journal_path, work.result_type) as journal:
                self._begin(journal, {**settings, "input folders": _folders_among(images)})
                try:
                    yield from _results(journal, compute, inputs, work.batch_size)
                    if journal.earlier_results and all(cast(Any, result).error for result in journal):
                        # As when a disk is not mounted. Finishing would delete the stopped run's results.
                        raise SwinkitError("None of the inputs could be read, so nothing was written.")
                    work.write(journal)
                except SwinkitError:
                    if journal.can_resume and self._journal_path:
                        log.info(f"The results so far are in {self._journal_path}. Continue with --resume.")
                    raise

    def _check(self, overwrite: bool, resume: bool) -> tuple[Path | None, bool]:
        """Where the journal goes, and whether it holds a run to resume."""
        path = self._choose_journal_path()
        if resume and not path:
            raise UsageError("resume continues a run that writes a table or other files, and none is named.")
        if len({os.path.realpath(output) for output in self._outputs.values()}) < len(self._outputs):
            raise UsageError(f"{' and '.join(self._outputs)} each need a path of their own.")
        is_stopped = path is not None and os.path.exists(path)  # noqa: PTH110 (Path.exists can raise)
        if is_stopped and not (resume or overwrite):
            raise UsageError(
                f"{path} holds the results of an unfinished run. "
                "Continue it with --resume, or start again with --overwrite."
            )
        for file in self._files.values():
            if resume and not (is_stopped or overwrite) and file.is_file():
                raise UsageError(f"{file} is finished, so there is nothing to resume. Replace it with --overwrite.")
            refuse_existing(file, overwrite or is_stopped)
        if self._folder:
            check_folder(self._folder, overwrite or is_stopped)
        return path, resume and is_stopped

    def _choose_journal_path(self) -> Path | None:
        """Beside the first file, where there must be room and permission to write, or else inside the folder."""
        for file in self._files.values():
            with write_errors(file):
                if not is_pipe_or_device(file):
                    named = file if file.name not in ("", "..") else file.resolve()
                    return named.parent / (shorten_name(named.name) + _SUFFIX)
        return self._folder and self._folder / f"results{_SUFFIX}"

    def _begin(self, journal: Journal[R], settings: Mapping[str, Any]) -> None:
        home = self._journal_path.parent if self._journal_path else Path()
        outputs = {name: os.path.relpath(path, home) for name, path in self._outputs.items()}
        settings = {"swinkit": version("swinkit"), **settings, **outputs}
        if not self._resumes:
            return journal.start(settings)
        journal.resume(settings)
        for path in self._outputs.values():
            remove_drafts(path)
        log.info(f"Resuming from the {journal.earlier_results:,} results in {self._journal_path}.")


def _folders_among(images: Images) -> list[str]:
    """Saved with the settings, so that resuming on other folders is refused and does not discard the results."""
    given = images if isinstance(images, list | tuple) else [images]
    paths = (expand_home(each) for each in given if isinstance(each, str | os.PathLike))
    return sorted(path.rstrip(os.sep) for path in paths if os.path.isdir(path))  # noqa: PTH112 (Path.is_dir can raise)


def _require_file(item: Input) -> Input:
    if item.path is None:
        raise UsageError(f"Only files can be resumed or shared among processes, and not {name_of(item.source)}.")
    return item


def _results(journal: Journal[Any], compute: Compute[R], inputs: Iterable[Input], batch_size: int) -> Iterator[R]:
    """Reuse each batch that the journal holds whole, and compute the others.

    Rounding depends on which images run together, so finishing half a batch would not give what one run gives.
    """
    if not journal.earlier_results:
        yield from _record(journal, compute, inputs)
        return
    remaining = iter(inputs)
    batches = iter(lambda: list(islice(remaining, batch_size)), [])
    looked_up = ([(item, journal.find(key_of(item))) for item in batch] for batch in batches)
    for is_done, run in groupby(looked_up, lambda batch: all(found for _, found in batch)):
        pairs: Iterator[tuple[Input, Any]] = (pair for batch in run for pair in batch)
        if not is_done:
            yield from _record(journal, compute, (item for item, _ in pairs))
            continue
        for item, (offset, result) in pairs:
            if result.error is None:
                journal.reuse(offset)
                yield result
            else:  # the cause may have gone
                yield from _record(journal, compute, [item])


def _record(journal: Journal[R], compute: Compute[R], inputs: Iterable[Input]) -> Iterator[R]:
    keys = deque[int]()

    def note_key(item: Input) -> Input:
        keys.append(key_of(item))  # before the file is read, in case it is changing
        return item

    for result in compute(map(note_key, inputs)):
        journal.add(keys.popleft(), result)
        yield result
