"""A model on its device, run over many images: what every verb but `train` shares."""

import copy
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from PIL import Image
from torch import Tensor, nn

from swinkit import weights
from swinkit._device import PRECISIONS, is_out_of_memory, pick_device
from swinkit._errors import SwinkitError, UsageError
from swinkit._log import log
from swinkit.data.images import Source, UnreadableImage, name_of
from swinkit.data.preprocess import ImageLoader, override_preprocessing
from swinkit.data.stream import Input, Outcome, pick_workers, read_batches
from swinkit.inference import exported
from swinkit.inference.options import RunOptions
from swinkit.models import DenseNetwork, Network
from swinkit.models.checksum import checksum_of
from swinkit.optimizing import Frozen, Plan, freeze, plan_for
from swinkit.weights.checkpoint import UnsupportedHead, unwrap

T = TypeVar("T")
R = TypeVar("R")
Model: TypeAlias = Network | Frozen | str | os.PathLike[str]
Size: TypeAlias = int | Sequence[int] | None
Device: TypeAlias = str | torch.device | None

NOT_FINITE = "the model's output is not finite; try --precision fp32, or check the weights"


class Output(NamedTuple):
    values: Tensor  # float32, on the CPU
    thumbnail: Image.Image | None


class Runner:
    """A model on its device, with a reader for its images.

    A model that the caller owns is never changed. If it is in training mode or on another device, a copy runs.
    In int8, and in bf16 on a CPU, a frozen copy runs, unless the caller needs `gradients`.
    `size` and `overrides` change the model as they do in `load`, and `range` and `bands` how images are read.
    With `backbone_only`, images are prepared for a segmenter's or a detector's backbone, and its head may be missing.
    """

    model: Any

    def __init__(
        self,
        model: Model,
        options: RunOptions | None = None,
        *,
        size: Size = None,
        range: Sequence[float] | None = None,
        bands: int | Sequence[int] | None = None,
        overrides: Mapping[str, Any] | None = None,
        gradients: bool = False,
        backbone_only: bool = False,
    ) -> None:
        options, overrides = options or RunOptions(), overrides or {}
        self.workers, precision = pick_workers(options.workers), options.precision
        if exported.is_onnx(model):  # the device is the runtime's, which takes its inputs from the CPU
            self.model = exported.open_model(model, options, size, overrides)
        elif options.runtime is not None:
            raise UsageError("runtime is for an .onnx file, and this model runs in PyTorch.")
        else:
            opener = partial(_torch_model, model, size, options.device, precision, gradients)
            try:
                self.model = opener(overrides)
            except UnsupportedHead:
                if not backbone_only:
                    raise
                self.model = opener({**overrides, "keep_head": False})
        self._autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
        self._opened, self._precision = self.model, precision or "fp32"
        if isinstance(self.model, Frozen):
            self._precision = self.model.plan.asked
            self.model, self._autocast = self.model.model, self.model.autocast
        elif precision not in (None, "fp32"):
            self._autocast = lambda: torch.autocast(self.device.type, PRECISIONS[precision])
        first = next(self.model.parameters(), torch.empty(0, dtype=torch.float32, device="cpu"))
        self.device, self.dtype = first.device, first.dtype
        is_cut = backbone_only and isinstance(self.model, DenseNetwork)
        preprocessing = self.model.backbone_preprocessing() if is_cut else self.model.preprocessing
        self.loader = ImageLoader(override_preprocessing(preprocessing, size=size, range=range, bands=bands))
        height, width = self.loader.preprocessing.size
        batch_at_224 = 8 if self.device.type == "cpu" else 64
        self.batch_size = options.batch_size or min(max(batch_at_224 * 224**2 // (height * width), 1), 256)

    def settings(self, **options: Any) -> dict[str, Any]:
        """What the results depend on, with a task's own `options`. Device and batch size change only rounding."""
        model, opened = self.model, self._opened
        checksum = opened.checksum if isinstance(opened, Frozen | exported.Exported) else checksum_of(model)
        described = ascii((model.config, list(model.labels or ()), list(model.label_ids or ()), model.multi_label))
        identity = f"{zlib.crc32(described.encode(), checksum):08x}"
        preprocessing = {f"the input's {name}": value for name, value in vars(self.loader.preprocessing).items()}
        return {"model": identity, "precision": self._precision, **options, **preprocessing}

    def read(
        self, read: Callable[[Source], T], inputs: Iterable[Input], batch_size: int | None = None
    ) -> Iterator[list[Outcome[T]]]:
        """Apply `read` to each input on the workers, and give the outcomes in order, a batch at a time."""
        # On a CPU, reading and computing take turns: a reader that displaces one model thread stalls them all.
        ahead = 0 if self.device.type == "cpu" else 2
        size = batch_size or self.batch_size
        with _memory_errors("cpu"):
            yield from read_batches(read, inputs, batch_size=size, workers=self.workers, ahead=ahead)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Call the model inside this, on inputs of this `device` and `dtype`. Do not yield from inside it."""
        with _memory_errors(self.device), torch.no_grad(), self._autocast():
            yield

    def map(
        self,
        read: Callable[[Source], T],
        compute: Callable[[list[T]], Iterable[R | None]],
        inputs: Iterable[Input],
    ) -> Iterator[Outcome[R]]:
        """Read the inputs, `compute` each batch of the readable ones, and give an outcome for each, in order.

        `compute` gives None for an image whose output is not finite. Failures are logged.
        """
        for batch in self.read(read, inputs):
            values = [item.value for item in batch if item.value is not None]
            with self.computing():
                results = iter(list(compute(values)) if values else ())
            for item in batch:
                if item.error is None and (result := next(results)) is not None:
                    yield Outcome(item.input, result)
                    continue
                error = item.error or UnreadableImage(name_of(item.input.source), NOT_FINITE)
                log.error(str(error))
                yield Outcome(item.input, error=error)

    def run(
        self, step: Callable[[Tensor], Tensor], inputs: Iterable[Input], thumbnail: int | None = None
    ) -> Iterator[Outcome[Output]]:
        """Pass images through `step` at the model's own size. `thumbnail` is the side of a picture to keep of each."""

        def read(source: Source) -> tuple[Tensor, Image.Image | None]:
            return self.loader.prepare(source), self.loader.thumbnail(source, thumbnail) if thumbnail else None

        def compute(batch: list[tuple[Tensor, Image.Image | None]]) -> Iterator[Output | None]:
            images, pictures = zip(*batch, strict=True)
            rows = step(torch.stack(images).to(self.device, self.dtype)).float().cpu()
            for values, picture in zip(rows, pictures, strict=True):
                yield Output(values, picture) if values.isfinite().all() else None

        return self.map(read, compute, inputs)


@contextmanager
def _memory_errors(device: str | torch.device) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise SwinkitError(f"Out of memory on {device}. Lower --batch-size or --size.") from error
        raise


def _torch_model(
    model: Any, size: Size, device: Device, precision: str | None, gradients: bool, overrides: Mapping[str, Any]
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
