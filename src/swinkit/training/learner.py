"""A model with its optimiser and its EMA: one optimisation step, and the tensors that a checkpoint saves."""

import copy
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from swinkit import ops
from swinkit._device import pick_dtype
from swinkit._log import log
from swinkit.models import backbone_of
from swinkit.optimizing import plan_for
from swinkit.tasks.options import TrainOptions
from swinkit.tasks.trainable import TrainingTask
from swinkit.training.batches import Batch, Lookahead, reseed
from swinkit.training.graphs import GraphedBackward
from swinkit.training.optimizer import Optimizer, freeze
from swinkit.training.processes import Processes


class Step(NamedTuple):
    """One step's totals over all processes."""

    images: int
    loss: float
    gradient_norm: float
    unreadable: list[str]

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.gradient_norm)


class _Objective(nn.Module):
    """A batch's summed loss as a module, so DistributedDataParallel sees one forward call for any task."""

    def __init__(self, model: nn.Module, task: TrainingTask) -> None:
        super().__init__()
        self.model, self.task = model, task

    def forward(self, batch: Batch) -> Tensor:
        if batch.images:
            return self.task.loss(self.model, batch.data) * batch.images
        # The other processes are waiting for a gradient of every parameter.
        return torch.stack([p.flatten()[0] for p in self.model.parameters() if p.requires_grad]).sum() * 0


def _dtype_that_runs(precision: str, processes: Processes) -> torch.dtype:
    """On an x86 CPU without bf16 instructions, torch would emulate them, at several times the cost of fp32."""
    if precision == "bf16" and (plan := plan_for(precision, processes.device)).kernel and plan.notice:
        if processes.is_main:
            log.warning(plan.notice)
        precision = plan.precision
    return pick_dtype(precision)


class Learner:
    def __init__(self, model: nn.Module, task: TrainingTask, options: TrainOptions, processes: Processes) -> None:
        self.optimization, self.machine, self.processes = options.optimization, options.machine, processes
        self.dtype = _dtype_that_runs(options.machine.precision, processes)
        self.ema_decay = options.regularization.ema
        self.total_batch = options.optimization.total_batch(processes.count)
        self.model = model.to(processes.device)
        freeze(model, options.tuning)
        if not options.network.scratch:
            backbone_of(model).prepare_fine_tuning(options.optimization.batch_size)
        backbone_of(model).checkpointing = options.machine.checkpointing
        backbone_of(model).set_drop_path(options.regularization.drop_path)
        self.objective = processes.wrap(_Objective(model, task))
        self.optimizer = Optimizer(model, options.tuning, options.optimization, self.total_batch)
        self.scaler = torch.GradScaler(processes.device.type, enabled=options.machine.precision == "fp16")
        self.average = copy.deepcopy(model).requires_grad_(False) if self.ema_decay else None
        self.top: dict[str, Tensor] | None = None  # the top-scoring epoch's weights, unless they are the current ones
        self._graphed = None
        is_one_pass = self.total_batch == options.optimization.batch_size and not options.machine.checkpointing
        if ops.kernel_name(processes.device) == "triton" and is_one_pass and task.suits_cuda_graphs:
            self._graphed = GraphedBackward(
                lambda data: self._backward(Batch(data, len(data[0]), [])), list(self.optimizer.named.values())
            )

    @property
    def result(self) -> nn.Module:
        """The model that is evaluated and saved."""
        return self.model if self.average is None else self.average

    def keep_as_top(self, model: nn.Module) -> None:
        self.top = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}

    def top_model(self) -> nn.Module:
        assert self.top
        model = copy.deepcopy(self.result)
        model.load_state_dict(self.top)
        return model

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(self.processes.device.type, self.dtype)

    def step(self, batches: Lookahead, count: int, number: int, rate_factor: float) -> Step:
        """Step along the mean gradient of `count` batches from each process. A step that is not finite is skipped.

        A GPU is given all its work, and the next batch, before anything waits for a result.
        """
        images, loss_sum, unreadable = self._accumulate(batches, count, number)
        loss_sum = self.processes.sum_tensor(loss_sum)
        images, failures = self.processes.all_sum(images, len(unreadable))
        unreadable = self.processes.gather(unreadable) if failures else []
        parameters = list(self.optimizer.named.values())
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        self.scaler.unscale_(self.optimizer)  # type: ignore[arg-type]
        self.scaler.update()
        if 0 < images < self.total_batch:
            torch._foreach_mul_(gradients, self.total_batch / images)
        norm = nn.utils.get_total_norm(gradients)
        if images:
            if self.optimization.clip:
                nn.utils.clip_grads_with_norm_(parameters, self.optimization.clip, norm)
            self.optimizer.step(rate_factor, skip=~(loss_sum.isfinite() & norm.isfinite()))
        self.model.zero_grad()
        if norm.is_cuda:
            batches.fetch_next()
        step = Step(int(images), loss_sum.item() / max(images, 1), norm.item(), unreadable)
        if images and step.is_finite:
            self._update_average(number)
        return step

    def tensors(self) -> dict[str, dict[str, Tensor]]:
        return {name: part.state_dict() for name, part in self._parts().items()} | {"top": self.top or {}}

    def restore(self, tensors: dict[str, dict[str, Tensor]]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(tensors.get(name, {}))
        self.top = {name: tensor.clone() for name, tensor in tensors.get("top", {}).items()} or None

    def _parts(self) -> dict[str, Any]:
        parts = {"model": self.model, "optimizer": self.optimizer, "average": self.average}
        return {name: part for name, part in parts.items() if part is not None}

    def _accumulate(self, batches: Iterator[Batch], count: int, number: int) -> tuple[float, Tensor, list[str]]:
        images, losses, unreadable = 0, [], []
        for index, batch in enumerate(islice(batches, count)):
            part = index * self.processes.count + self.processes.rank
            reseed(self.machine.seed, "model", number, part, device=self.processes.device)
            objective, is_last = self.objective, index == count - 1
            with (
                objective.no_sync() if isinstance(objective, DistributedDataParallel) and not is_last else nullcontext()
            ):
                losses.append(self._graphed(batch.data) if self._graphed and batch.images else self._backward(batch))
            images += batch.images
            unreadable += batch.unreadable
        return images, torch.stack(losses).sum(), unreadable

    def _backward(self, batch: Batch) -> Tensor:
        with self.autocast():
            loss = self.objective(batch)
        self.scaler.scale(loss * (self.processes.count / self.total_batch)).backward()
        return loss.detach()

    @torch.no_grad()
    def _update_average(self, number: int) -> None:
        if self.average is None:
            return
        decay = min(self.ema_decay, (1 + number) / (10 + number))  # warms up, so that early weights fade fast
        torch._foreach_lerp_(list(self.average.parameters()), list(self.model.parameters()), 1 - decay)
        for averaged, buffer in zip(self.average.buffers(), self.model.buffers(), strict=True):
            averaged.copy_(buffer)
