"""Sharing inputs among the processes that torchrun starts.

The first process lists the inputs, deals them out in rounds of whole batches, and collects the results in order. So
each batch is the one that a single process would run, and only the first needs the list and the journal.
"""

import atexit
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from swinkit._errors import SwinkitError
from swinkit.data.stream import Input

T = TypeVar("T")
Compute = Callable[[Iterable[Input]], Iterator[T]]

# Longer rounds lose less time to waiting for the slowest process, and more work to a kill.
_ROUND_SECONDS = 5
_MAX_BATCHES = 64  # for one process in one round
_TIMEOUT = timedelta(days=7)  # one scene can take hours, and a process that dies is noticed at once


class Team:
    """One process, or with `distributed` all those that were started together."""

    def __init__(self, distributed: bool) -> None:
        self.rank, self.count = 0, 1
        self._in_round = False
        if distributed and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            self._join()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def on_main(self, work: Callable[[], T]) -> T:
        """Do `work` in the first process, and give every process its result or its error."""
        if self.count == 1:
            return work()
        outcome = [_attempt(work) if self.is_main else None]
        with _lost_contact():
            dist.broadcast_object_list(outcome, src=0, group=self._group)
        return _unwrap(outcome[0])

    def agree(self, value: Any) -> bool:
        """Whether every process has this value."""
        if self.count == 1:
            return True
        values = [None] * self.count
        with _lost_contact():
            dist.all_gather_object(values, value, group=self._group)
        return all(each == value for each in values)

    @contextmanager
    def lead(self, compute: Compute[T], batch_size: int) -> Iterator[Compute[T]]:
        """In the first process: a function like `compute` that all the processes run, while the others `follow`."""
        if self.count == 1:
            yield compute
            return
        try:
            yield lambda inputs: self._deal(compute, iter(inputs), batch_size)
        finally:
            if not self._in_round:  # otherwise the others are not listening, and stop when this process ends
                with suppress(SwinkitError):
                    self._round(compute, [None] * self.count)

    def follow(self, compute: Compute[T]) -> None:
        while self._round(compute, None) is not None:
            pass

    def _deal(self, compute: Compute[T], inputs: Iterator[Input], batch_size: int) -> Iterator[T]:
        batches = 1
        while (shares := [list(islice(inputs, batches * batch_size)) for _ in range(self.count)])[0]:
            started = time.monotonic()
            outcomes = self._round(compute, shares) or []
            is_short = time.monotonic() - started < _ROUND_SECONDS
            batches = min(2 * batches, _MAX_BATCHES) if is_short else max(batches // 2, 1)
            for outcome in outcomes:
                yield from _unwrap(outcome)

    def _round(self, compute: Compute[T], shares: list[Any] | None) -> list[Any] | None:
        """Hand out the shares, do this process's own, and collect the outcomes. A share of None ends the work."""
        own: list[Any] = [None]
        outcomes: list[Any] = [None] * self.count
        self._in_round = True
        with _lost_contact():
            dist.scatter_object_list(own, shares, src=0, group=self._group)
        if own[0] is None:
            return None
        outcome = _attempt(lambda: list(compute(own[0])))
        with _lost_contact():
            dist.gather_object(outcome, outcomes if self.is_main else None, dst=0, group=self._group)
        self._in_round = False
        return outcomes

    def _join(self) -> None:
        try:
            if not dist.is_initialized():
                dist.init_process_group("gloo")
                atexit.register(_leave)
            self._group: Any = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        except (RuntimeError, ValueError) as error:
            raise SwinkitError(
                f"WORLD_SIZE is set, but the other processes could not be joined ({error}). "
                "Start them with torchrun, or run alone with --no-distributed."
            ) from error
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        if (devices := torch.accelerator.device_count()) > 1:  # "cuda" then means this process's own
            torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", self.rank)) % devices)


def _leave() -> None:
    if dist.is_initialized():  # the caller may have closed it
        dist.destroy_process_group()


def _attempt(work: Callable[[], T]) -> T | SwinkitError:
    try:
        return work()
    except SwinkitError as error:
        return error


def _unwrap(outcome: Any) -> Any:
    if isinstance(outcome, SwinkitError):
        raise outcome
    return outcome


@contextmanager
def _lost_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise SwinkitError("Another process of this run has stopped, or cannot be reached.") from error
