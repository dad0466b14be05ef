"""A classifier's answer for one image."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from swinkit.tasks.classify.metrics import THRESHOLD

TOP_K = 5


@dataclass(frozen=True)
class Label:
    label: str
    index: int
    score: float


@dataclass(frozen=True)
class Classification:
    path: str | None  # None for an image given in memory
    labels: tuple[Label, ...] = ()  # best first
    error: str | None = None  # why the image could not be read
    scores: dict[str, float] | None = field(default=None, repr=False)  # of every class in order, if asked for

    def to_dict(self) -> dict[str, Any]:
        """The object that `predict --json` prints."""
        if self.error is not None:
            return {"path": self.path, "error": self.error}
        record = {"path": self.path, "labels": [asdict(label) for label in self.labels]}
        return record if self.scores is None else {**record, "scores": self.scores}


def scores_of(logits: Tensor, multi_label: bool) -> Tensor:
    return logits.sigmoid() if multi_label else logits.softmax(dim=-1)


def labels_to_show(labels: Sequence[Label]) -> list[Label]:
    """The best few labels, and any other whose score passes the threshold."""
    return [label for rank, label in enumerate(labels) if rank < TOP_K or label.score >= THRESHOLD]
