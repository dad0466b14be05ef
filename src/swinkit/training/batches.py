"""Which images go into which batch, and reading them.

Every random draw follows from the seed and a position in the run, so a run can resume at any step, with any
number of workers.
"""

import hashlib
import signal
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from itertools import islice, tee
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from swinkit._errors import SwinkitError
from swinkit.tasks.options import Machine, Optimization
from swinkit.tasks.trainable import Examples, Split
from swinkit.training.processes import Processes
from swinkit.training.workers import plan_workers, script_hidden


def reseed(*position: int | str, device: torch.device | None = None) -> None:
    """Seed the CPU's generator, and the device's, from the run's seed and a position in the run."""
    seed = int.from_bytes(hashlib.blake2b(repr(position).encode(), digest_size=7).digest())
    torch.default_generator.manual_seed(seed)
    if device and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


class Request(NamedTuple):
    split: Split
    epoch: int
    indices: list[int]


class Batch(NamedTuple):
    data: Any  # None if it has no images
    images: int
    unreadable: list[str]  # a message for each file


def _finish(batch: Batch, examples: Examples, seed: int, request: Request, device: torch.device | None = None) -> Batch:
    reseed(seed, "finish", request.epoch, *request.indices[:1], device=device)
    return batch._replace(data=examples.finish(batch.data)) if batch.images else batch


class _Reader(Dataset[Batch]):
    def __init__(self, splits: Mapping[Split, Examples], seed: int, finishes: bool) -> None:
        self.splits, self.seed, self.finishes = splits, seed, finishes

    def __getitem__(self, request: Request) -> Batch:
        samples, items, unreadable = self.splits[request.split], [], []
        for index in request.indices:
            reseed(self.seed, "image", request.epoch, index)
            try:
                items.append(samples[index])
            except SwinkitError as error:
                unreadable.append(str(error))
        reseed(self.seed, "batch", request.epoch, *request.indices[:1])
        batch = Batch(samples.collate(items) if items else None, len(items), unreadable)
        return _finish(batch, samples, self.seed, request) if self.finishes else batch


class _Requests:
    """The loader's sampler. Its contents change, so that one set of workers serves every epoch and split."""

    pending: Iterable[Request] = ()

    def __iter__(self) -> Iterator[Request]:
        return iter(self.pending)


class Lookahead(Iterator[Batch]):
    """Batches, of which the next can be fetched before it is asked for."""

    def __init__(self, batches: Iterator[Batch]) -> None:
        self._batches, self._fetched = batches, list[Batch]()

    def fetch_next(self) -> None:
        self._fetched = self._fetched or list(islice(self._batches, 1))

    def __next__(self) -> Batch:
        return self._fetched.pop() if self._fetched else next(self._batches)


class Batches:
    def __init__(
        self,
        splits: Mapping[Split, Examples],
        optimization: Optimization,
        machine: Machine,
        processes: Processes,
        dataset: Any = None,
    ) -> None:
        """`dataset` is the user's own object, if the images come from one."""
        self.splits, self.optimization, self.seed, self.processes = splits, optimization, machine.seed, processes
        self.total_batch = optimization.total_batch(processes.count)
        self.steps_per_epoch = -(-len(splits["train"]) // self.total_batch)
        # More batches in a step than there are images would only be empty.
        self.accumulate = min(optimization.accumulate, -(-len(splits["train"]) // processes.count))
        self.scored_splits = [split for split in splits if split != "train"]
        workers, self._hides_script = plan_workers(machine.workers, dataset)
        self._requests, self._on_cuda = _Requests(), processes.device.type == "cuda"
        self._loader = DataLoader(
            _Reader(splits, machine.seed, finishes=not self._on_cuda),
            batch_size=None,
            sampler=self._requests,
            collate_fn=_identity,
            num_workers=workers,
            persistent_workers=workers > 0,
            worker_init_fn=_ignore_signals,
            pin_memory=self._on_cuda,
        )

    def training(self, epoch: int, first_step: int) -> Lookahead:
        """This process's batches, `accumulate` for each step. Some may be empty."""
        reseed(self.seed, "order", epoch)
        steps = self.splits["train"].steps(self.steps_per_epoch)[first_step:]
        rank, count = self.processes.rank, self.processes.count
        parts = (part for step in steps for part in step.tensor_split(count * self.accumulate)[rank::count])
        return Lookahead(self._read(Request("train", epoch, part.tolist()) for part in parts))

    def evaluation(self, split: Split) -> Iterator[Batch]:
        """This process's share of a split. No image is repeated to fill a batch."""
        parts = torch.arange(len(self.splits[split])).split(self.optimization.batch_size)
        return self._read(
            Request(split, 0, part.tolist()) for part in parts[self.processes.rank :: self.processes.count]
        )

    def close(self) -> None:
        """End the workers now: they ignore the signal with which Python would end them at exit."""
        if (workers := self._loader._iterator) is not None:
            workers._shutdown_workers()  # type: ignore[attr-defined]

    def _read(self, requests: Iterable[Request]) -> Iterator[Batch]:
        from accelerate.utils import send_to_device

        self._requests.pending, ours = tee(requests)
        with script_hidden() if self._hides_script else nullcontext():
            batches = iter(self._loader)
        device = self.processes.device
        for batch, request in zip(batches, ours, strict=True):
            batch = batch._replace(data=send_to_device(batch.data, device, non_blocking=self._on_cuda))
            yield _finish(batch, self.splits[request.split], self.seed, request, device) if self._on_cuda else batch


def _identity(batch: Any) -> Any:
    return batch


def _ignore_signals(worker: int) -> None:
    """A terminal or a scheduler signals the workers too, and the loop needs them until it has finished its step."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
