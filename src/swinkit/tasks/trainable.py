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
    """One split, ready for the model. Loader workers get a copy, so it holds no model.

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

    def steps(self, count: int) -> Sequence[Tensor]:
        """The indices for each step of one training epoch.

        The steps share the images out evenly, since a last step of one or two would be mostly noise.
        """
        return torch.randperm(len(self)).tensor_split(count)


class Picture(NamedTuple):
    image: "Image"
    caption: Sequence[str]  # lines


@dataclass(frozen=True)
class Section:
    """A part of the report. All its text is escaped, and so may come from users."""

    title: str
    note: str = ""
    figure: "Figure | None" = None
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str | int | float | None]] = ()
    shaded: bool = False  # each row is a name and counts, shaded by their share of the row
    pictures: Sequence[Picture] = ()


class Evaluation(NamedTuple):
    metrics: dict[str, float | None]  # None where the data does not define one
    intervals: Callable[[Collection[str]], Intervals]  # of at least these metrics
    sections: Callable[[], list[Section]]  # drawn for the best epoch only


class TrainingTask(ABC, Generic[D, M]):
    """A task's data, model, loss and evaluation. The loop calls `defaults`, `prepare` and then the rest.

    It is made from what `training_splits` gives, and refuses data that the task cannot learn from.
    """

    metrics: Sequence[str]  # the keys of an Evaluation, the default first
    summary: str  # a few words on the data

    def __init__(self, data: D) -> None:
        self.data = data
        self.counts: dict[Split, int] = {
            split: len(data.splits[split]) for split in get_args(Split) if split in data.splits
        }
        self._groups: dict[Split, np.ndarray] = {}

    def fingerprint(self, run_format: int) -> str:
        """Changes when the files, their labels or their splits do. Each format of run folder has its own."""
        splits = self.data.splits
        digest = hashlib.sha256(ascii(self.data.classes).encode() + splits["train"].text + self.annotations(run_format))
        for samples in splits.values():
            digest.update(samples.spans.astype("<i8").tobytes() + samples.labels.astype("<i4").tobytes())
            for column in (samples.values, samples.windows):
                if column is not None:
                    digest.update(column.astype("<f8").tobytes())
        return digest.hexdigest()

    def annotations(self, run_format: int) -> bytes:
        """A digest of any labels that `Samples` does not hold, for the fingerprint."""
        return b""

    def groups(self, split: Split) -> np.ndarray:
        """Equal for images that are not independent, which intervals must allow for."""
        if split not in self._groups:
            self._groups[split] = independent_groups(self.data.splits[split], self.data.multi_label)
        return self._groups[split]

    def for_saving(self, model: M) -> M:
        """The model as users get it, if that differs from the one that learns."""
        return model

    @abstractmethod
    def new_model(self, options: FlatOptions) -> M:
        """The model to start from: `options.model`, fitted to this data. It is a backbone, or holds one."""

    @abstractmethod
    def defaults(self, options: FlatOptions, model: M, device: torch.device) -> FlatOptions:
        """`options` with the batch size, the epochs and this task's own options decided.

        What stays unset gets the default that all tasks share.
        """

    @abstractmethod
    def prepare(self, options: TrainOptions, model: M, device: torch.device) -> Mapping[Split, Examples]:
        """Set the loss up for the resolved options, and give the splits."""

    @abstractmethod
    def loss(self, model: M, batch: Any) -> Tensor:
        """The mean loss over a training batch's images."""

    @abstractmethod
    def predict(self, model: M, batch: Any) -> Any:
        """What `score` needs of one batch, on the CPU."""

    @abstractmethod
    def score(self, split: Split, predictions: list[Any]) -> Evaluation:
        """The metrics, from what `predict` gave for every batch. The batches come in no particular order."""
