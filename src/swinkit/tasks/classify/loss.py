"""A classifier's loss, against the labels and against a teacher."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinkit._errors import UsageError
from swinkit.data.samples import Samples
from swinkit.data.tensors import denormalize, normalize
from swinkit.models import Backbone, Preprocessing, backbone_of
from swinkit.tasks.matching import named_weights
from swinkit.tasks.options import Distillation


class Teacher:
    """Runs on the student's batches, converted to the teacher's own size and normalisation."""

    def __init__(self, model: Backbone, columns: Sequence[int], student: Preprocessing, device: torch.device) -> None:
        if model.config.in_channels != len(student.mean):
            raise UsageError(
                f"The teacher takes {model.config.in_channels} channels, and the data has {len(student.mean)}."
            )
        self.model, self.columns, self.student = model.to(device).eval(), list(columns), student

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """Logits for the student's classes."""
        ours, theirs = self.student, self.model.preprocessing

        def bands(values: Sequence[float]) -> Tensor:
            return images.new_tensor(values)[:, None, None]

        images = denormalize(images, ours)
        if ours.ranges and theirs.ranges:
            (low, high), (new_low, new_high) = (map(bands, zip(*p.ranges or (), strict=True)) for p in (ours, theirs))
            images = (low + images * (high - low) - new_low) / (new_high - new_low)
        if theirs.size != ours.size:
            images = F.interpolate(images, theirs.size, mode="bicubic", antialias=True)
        return self.model(normalize(images, theirs))[:, self.columns].float()


@dataclass(frozen=True)
class Loss:
    """Targets are (B, classes) and may be soft. The result is a mean over images, so batches can be pooled."""

    smoothing: float
    distillation: Distillation
    multi_label: bool
    weights: Tensor  # of each class
    teacher: Teacher | None

    def __call__(self, model: nn.Module, images: Tensor, targets: Tensor) -> Tensor:
        if self.teacher is None:
            return self._against_labels(model(images).float(), targets)
        heads = backbone_of(model).logits_by_head(images).float()
        imitation = self._against_teacher(heads[-1], self.teacher(images))
        assert self.distillation.distill_weight
        return self._against_labels(heads[0], targets).lerp(imitation, self.distillation.distill_weight)

    def _against_labels(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Each label is weighted before it is smoothed, and a mixed target costs the same mix of its labels' losses.

        torch's own weights come after the smoothing, and so would push every image towards the rare classes.
        """
        smoothing, weighted = self.smoothing, targets * self.weights
        if self.multi_label:
            mass = weighted + (1 - targets)
            return F.binary_cross_entropy_with_logits(logits, weighted / mass * (1 - smoothing) + smoothing / 2, mass)
        mass = weighted.sum(1, keepdim=True)
        losses = F.cross_entropy(logits, weighted / mass, label_smoothing=smoothing, reduction="none")
        return (losses * mass[:, 0]).mean()

    def _against_teacher(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        if self.distillation.distill == "hard":
            decisions = (teacher_logits > 0).float() if self.multi_label else teacher_logits.argmax(1)
            return plain_losses(logits, decisions, self.multi_label).mean()
        temperature = self.distillation.temperature
        assert temperature
        logits, teacher_logits = logits / temperature, teacher_logits / temperature
        if self.multi_label:
            return temperature**2 * F.binary_cross_entropy_with_logits(logits, teacher_logits.sigmoid())
        return temperature**2 * F.kl_div(
            logits.log_softmax(1), teacher_logits.log_softmax(1), reduction="batchmean", log_target=True
        )


def plain_losses(logits: Tensor, targets: Tensor, multi_label: bool) -> Tensor:
    """One for each image."""
    if multi_label:
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(1)
    return F.cross_entropy(logits, targets, reduction="none")


def class_weights(choice: str | dict[str, float], classes: Sequence[str], train: Samples, multi_label: bool) -> Tensor:
    """Single-label weights average 1 over the images. Multi-label weights apply to each class's positives."""
    counts = train.counts(len(classes))
    weights = np.ones(len(classes))
    if choice == "balanced":
        weights = (np.maximum(len(train) - counts, 1) if multi_label else 1) / np.maximum(counts, 1)
    elif isinstance(choice, dict):
        weights = named_weights(choice, classes)
    return torch.from_numpy(weights if multi_label else weights / np.average(weights, weights=counts)).float()
