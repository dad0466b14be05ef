"""A model on its device, run over many images: what every verb but `train` shares."""

import copy
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, fields
from typing import Any, TypeAlias, TypeVar

import torch
from PIL import Image
from torch import Tensor, nn

from swinkit import weights
from swinkit._device import PRECISIONS, is_out_of_memory, pick_device
from swinkit._errors import SwinkitError, UsageError, suggest
from swinkit.data.images import Source, UnreadableImage, name_of
from swinkit.data.preprocess import ImageLoader, override_preprocessing
from swinkit.data.stream import Input, Outcome, pick_workers, read_batches
from swinkit.inference import exported
from swinkit.models import Network
from swinkit.optimizing import Frozen, Plan, freeze, plan_for
from swinkit.weights.checkpoint import unwrap
from swinkit.weights.overrides import Overrides

log = logging.getLogger("swinkit")

T = TypeVar("T")
Model: TypeAlias = Network | Frozen | str | os.PathLike[str]
Size: TypeAlias = int | Sequence[int] | None
Device: TypeAlias = str | torch.device | None

NOT_FINITE = "the model's output is not finite; try --precision fp32, or check the weights"

_OPTIONS = {"top_k", "split", "out", "overwrite", "range", "batch_size", "device", "precision", "workers"}
_OPTIONS |= {"min_score", "resize", "tile", "scales", "flip", "ignore_index", "runtime"}
_OVERRIDES = {field.name for field in fields(Overrides)}


@dataclass(frozen=True)
class Output:
    """What the model made of one image, or else why it made nothing."""

    input: Input
    values: Tensor | None = None  # float32, on the CPU
    thumbnail: Image.Image | None = None
    error: str | None = None


class Runner:
    """A model on its device, with a reader for its images.

    A model that the caller owns is never changed. If it is in training mode or on another device, a copy runs.
    In int8, and in bf16 on a CPU, a frozen copy runs, unless the caller needs `gradients`.
    """

    model: Any

    def __init__(
        self,
        model: Model,
        gradients: bool = False,
        /,
        *,
        size: Size = None,
        range: Sequence[float] | None = None,
        batch_size: int | None = None,
        device: Device = None,
        precision: str | None = None,
        runtime: str | None = None,
        workers: int | None = None,
        **overrides: Any,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise UsageError(f"batch_size must be 1 or more, not {batch_size}.")
        self.workers, precision = pick_workers(workers), _checked_precision(precision)
        for name in overrides.keys() - _OVERRIDES:
            raise UsageError(f"There is no option {name!r} here.{suggest(name, (_OPTIONS | _OVERRIDES) - {name})}")
        if exported.is_onnx(model):  # `device` is the runtime's, which takes its inputs from the CPU
            self.model = exported.open_file(
                model, runtime=runtime, device=device, size=size, precision=precision, overrides=overrides
            )
        elif runtime is not None:
            raise UsageError("runtime is for an .onnx file, and this model runs in PyTorch.")
        else:
            self.model = _in_torch(model, size, device, precision, gradients, overrides)
        self._autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
        if isinstance(self.model, Frozen):
            self.model, self._autocast = self.model.model, self.model.autocast
        elif precision not in (None, "fp32"):
            self._autocast = lambda: torch.autocast(self.device.type, PRECISIONS[precision])
        first = next(self.model.parameters(), torch.empty(0, dtype=torch.float32, device="cpu"))
        self.device, self.dtype = first.device, first.dtype
        self.loader = ImageLoader(override_preprocessing(self.model.preprocessing, size=size, range=range))
        height, width = self.loader.preprocessing.size
        at_224 = 8 if self.device.type == "cpu" else 64
        self.batch_size = batch_size or min(max(at_224 * 224**2 // (height * width), 1), 256)

    def read(
        self, read: Callable[[Source], T], inputs: Iterable[Input], batch_size: int | None = None
    ) -> Iterator[list[Outcome[T]]]:
        """Apply `read` to each input on the workers, and give the outcomes in order, a batch at a time."""
        # On a CPU, reading and computing take turns: a reader that displaces one model thread stalls them all.
        ahead = 0 if self.device.type == "cpu" else 2
        return read_batches(read, inputs, batch_size=batch_size or self.batch_size, workers=self.workers, ahead=ahead)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Call the model inside this, on inputs of this `device` and `dtype`. Do not yield from inside it."""
        try:
            with torch.no_grad(), self._autocast():
                yield
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise SwinkitError(f"Out of memory on {self.device}. Lower --batch-size or --size.") from error
            raise

    def run(
        self, step: Callable[[Tensor], Tensor], inputs: Iterable[Input], thumbnail: int | None = None
    ) -> Iterator[Output]:
        """Pass the inputs through `step` in batches, and give one Output for each, in order. Failures are logged."""

        def read(source: Source) -> tuple[Tensor, Image.Image | None]:
            return self.loader.prepare(source), self.loader.thumbnail(source, thumbnail) if thumbnail else None

        for batch in self.read(read, inputs):
            images = [item.value[0] for item in batch if item.value]
            rows = iter(self._forward(step, images) if images else ())
            for item in batch:
                error = item.error
                if item.value:
                    values = next(rows)
                    if values.isfinite().all():
                        yield Output(item.input, values, item.value[1])
                        continue
                    error = UnreadableImage(name_of(item.input.source), NOT_FINITE)
                assert error is not None
                log.error(str(error))
                yield Output(item.input, error=error.reason)

    def _forward(self, step: Callable[[Tensor], Tensor], images: list[Tensor]) -> Tensor:
        with self.computing():
            return step(torch.stack(images).to(self.device, self.dtype)).float().cpu()


def _checked_precision(precision: str | None) -> str | None:
    known = (*PRECISIONS, "int8")
    if precision and precision.lower() not in known:
        raise UsageError(f"precision must be one of {', '.join(known)}, not {precision!r}.")
    return precision.lower() if precision else None


def _in_torch(
    model: Any, size: Size, device: Device, precision: str | None, gradients: bool, overrides: dict[str, Any]
) -> nn.Module:
    """The caller's model if it can run as it is, or else a copy that can."""
    if isinstance(model, str | os.PathLike):
        chosen, plan = _placement(device, precision, gradients)
        loaded = weights.load(model, size=size, **overrides)
        return freeze(loaded, plan) if plan else loaded.to(chosen)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    if not hasattr(model, "preprocessing"):
        raise UsageError(f"The first argument is a swinkit model or a name to load, not {type(model).__name__}.")
    if overrides:
        raise UsageError(f"{', '.join(overrides)}: not an option here. Overrides go to swinkit.load.")
    if isinstance(model, Frozen):
        model.check_request(precision, device)
        return model
    first = next(model.parameters())
    if device is None and first.device.type != "cpu" and precision != "int8":
        device = first.device
    chosen, plan = _placement(device, precision, gradients)
    if plan:
        return freeze(copy.deepcopy(unwrap(model)), plan)
    dtype = torch.float32 if precision else first.dtype
    there = first.device == torch.empty(0, device=chosen).device and first.dtype == dtype
    ready = there and not any(module.training for module in model.modules())
    return model if ready else copy.deepcopy(model).to(chosen, dtype).eval()


def _placement(device: Device, precision: str | None, gradients: bool) -> tuple[torch.device, Plan | None]:
    """The device, and how to freeze the model if this precision runs on the CPU kernel."""
    if precision == "int8" and gradients:
        raise UsageError("This needs gradients, which int8 does not give. Leave the precision out.")
    if precision == "int8" or (precision == "bf16" and not gradients and pick_device(device).type == "cpu"):
        plan = plan_for(precision, device)
        return plan.device, plan
    return pick_device(device), None
