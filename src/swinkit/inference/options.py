"""Where and how a model runs over many images."""

from dataclasses import dataclass

import torch

from swinkit._device import PRECISIONS
from swinkit._errors import UsageError


@dataclass
class RunOptions:
    """None leaves an option to suit the model and the machine."""

    device: str | torch.device | None = None
    precision: str | None = None
    batch_size: int | None = None
    workers: int | None = None  # threads that read images
    runtime: str | None = None  # for an .onnx file

    def __post_init__(self) -> None:
        if self.batch_size is not None and self.batch_size < 1:
            raise UsageError(f"batch_size must be 1 or more, not {self.batch_size}.")
        known = (*PRECISIONS, "int8")
        if self.precision and self.precision.lower() not in known:
            raise UsageError(f"precision must be one of {', '.join(known)}, not {self.precision!r}.")
        self.precision = self.precision.lower() if self.precision else None
