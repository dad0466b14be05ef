"""The processes that share a run: one, or several started by torchrun."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from swinkit._errors import SwinkitError, UsageError

T = TypeVar("T")


class Processes:
    def __init__(self, device: torch.device) -> None:
        self.rank, self.count, self.device = 0, 1, device
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            if device.index is not None:
                raise UsageError(
                    f"Each process takes a device of its own, so give --device {device.type}, not {device}."
                )
            # Only the process group is accelerate's. An Accelerator would fix one precision for the life of the
            # interpreter, and would repeat images to fill the last batch.
            from accelerate import PartialState

            state = PartialState(cpu=device.type == "cpu")
            atexit.register(state.destroy_process_group)
            self.rank, self.count = state.process_index, state.num_processes
            self.device = device if device.type == "cpu" else state.device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @contextmanager
    def use_device(self) -> Iterator[None]:
        """Make the device the current one, and restore the caller's random state afterwards."""
        with ExitStack() as stack:
            indices = []
            if self.device.type != "cpu":
                stack.enter_context(torch.accelerator.device_index(self.device.index))
                indices = [torch.accelerator.current_device_index()]
            stack.enter_context(torch.random.fork_rng(indices, device_type=self.device.type))
            stack.enter_context(torch.inference_mode(False))  # which also turns gradients on
            yield

    def wrap(self, module: nn.Module) -> nn.Module:
        """The module, with gradients averaged over the processes."""
        return DistributedDataParallel(module) if self.count > 1 else module

    def all_sum(self, *values: float) -> list[float]:
        if self.count == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(totals)
        return totals.tolist()

    def sum_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, items: list[T]) -> list[T]:
        """Every process's items, on every process."""
        if self.count == 1:
            return items
        parts: list[Any] = [None] * self.count
        dist.all_gather_object(parts, items)
        return [item for part in parts for item in part]

    def run_on_main(self, work: Callable[[], T]) -> T:
        """Do `work` in the first process, and give every process its result or its error.

        All use of the run folder goes through here, so the other machines need not see it.
        """
        if self.count == 1:
            return work()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome = [work()]
            except SwinkitError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], SwinkitError):
            raise outcome[0]
        return outcome[0]
