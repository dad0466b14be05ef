"""What the training loop needs from a task."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar, get_args

import numpy as np
import torch
from torch import Tensor, nn

from swinkit.data.samples import LabelledData
from swinkit.data.splits import independent_groups
from swinkit.tasks.intervals import Intervals
from swinkit.tasks.options import FlatOptions, TrainOptions

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image

Split = Literal["train", "val", "test"]
D = TypeVar("D", bound=LabelledData)
M = TypeVar("M", bound=nn.Module)


class Examples(ABC):
    """One split as a dataset. It is copied to each data-loading worker, so it must not hold the model.

    Each method runs with torch's global generator freshly seeded, and takes all its randomness from there.
    """

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Any:
        """One image with its target. Raises SwinkitError for a file that cannot be read, which is then skipped."""

    @abstractmethod
    def collate(self, items: list[Any]) -> Any:
        """A batch: tensors in any nesting of tuples, lists and dicts."""

    def finish(self, batch: Any) -> Any:
        """The changes that suit a whole batch. A GPU makes them itself, so that the workers only have to read."""
        return batch

    def steps(self, count: int) -> Sequence[Tensor]:
        """The example indices for each of the `count` optimiser steps of one epoch.

        The steps are of nearly equal size, since a last step of one or two images would be mostly noise.
        """
        return torch.randperm(len(self)).tensor_split(count)


class Picture(NamedTuple):
    image: "Image"
    caption: Sequence[str]  # lines


@dataclass(frozen=True)
class Section:
    """A part of the report. Its text is HTML-escaped, so it may safely come from users."""

    title: str
    note: str = ""
    figure: "Figure | None" = None
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str | int | float | None]] = ()
    shaded: bool = False  # as in a confusion matrix: each count is shaded by its share of its row
    pictures: Sequence[Picture] = ()


class Evaluation(NamedTuple):
    metrics: dict[str, float | None]  # None where the data does not define one
    intervals: Callable[[Collection[str]], Intervals]  # computes confidence intervals for at least these metrics
    sections: Callable[[], list[Section]]  # draws the report's sections; called for the best epoch only


class TrainingTask(ABC, Generic[D, M]):
    """A task's data, model, loss and evaluation. A run calls `new_model`, `defaults` and `prepare`, in that order.

    The constructor takes data that is already split, and raises if the task cannot learn from it.
    """

    metrics: Sequence[str]  # the choices for --metric, the default first
    summary: str  # describes the data in the run's plan and report, as in "10 classes"
    # Whether a training batch is a few tensors of fixed shapes, and `loss` copies nothing to or from the CPU.
    suits_cuda_graphs = False

    def __init__(self, data: D) -> None:
        self.data = data
        self.counts: dict[Split, int] = {
            split: len(data.splits[split]) for split in get_args(Split) if split in data.splits
        }
        self._groups: dict[Split, np.ndarray] = {}

    def fingerprint(self, run_format: int) -> str:
        """A hash of the file names, labels and splits. What it covers depends on the run folder's format version."""
        splits = self.data.splits
        digest = hashlib.sha256(ascii(self.data.classes).encode() + splits["train"].text + self.annotations(run_format))
        for samples in splits.values():
            digest.update(samples.spans.astype("<i8").tobytes() + samples.labels.astype("<i4").tobytes())
            for column in (samples.values, samples.windows):
                if column is not None:
                    digest.update(column.astype("<f8").tobytes())
        return digest.hexdigest()

    def annotations(self, run_format: int) -> bytes:
        """Bytes for the fingerprint that identify the labels kept outside `Samples`, such as masks or boxes."""
        return b""

    def groups(self, split: Split) -> np.ndarray:
        """Each image's group id. Confidence intervals count a group, such as one patient's scans, as one sample."""
        if split not in self._groups:
            self._groups[split] = independent_groups(self.data.splits[split], self.data.multi_label)
        return self._groups[split]

    def for_saving(self, model: M) -> M:
        """The model to save. A task overrides this if that differs from the one being trained, as a regressor does."""
        return model

    @abstractmethod
    def new_model(self, options: FlatOptions) -> M:
        """The model to start from: `options.model`, adapted to this data. It is a backbone, or holds one."""

    @abstractmethod
    def defaults(self, options: FlatOptions, model: M, device: torch.device) -> FlatOptions:
        """`options` with defaults filled in for the batch size, the epochs and this task's own options.

        What stays unset gets the default that all tasks share.
        """

    @abstractmethod
    def prepare(self, options: TrainOptions, model: M, device: torch.device) -> Mapping[Split, Examples]:
        """Set up the loss from the final options, and return each split's examples."""

    @abstractmethod
    def loss(self, model: M, batch: Any) -> Tensor:
        """The mean loss over a training batch's images."""

    @abstractmethod
    def predict(self, model: M, batch: Any) -> Any:
        """Run the model on one evaluation batch. The result is on the CPU, and is later passed to `score`."""

    @abstractmethod
    def score(self, split: Split, predictions: list[Any]) -> Evaluation:
        """The metrics, from what `predict` gave for every batch. The batches come in no particular order."""
