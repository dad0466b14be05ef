"""A segmenter's loss: cross-entropy and Dice over the labelled pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from swinkit.data.masks.coding import IGNORED
from swinkit.models.resampling import upsample_by_products
from swinkit.tasks.matching import named_weights

AUXILIARY = 0.4  # the weight of the auxiliary head's cross-entropy


@dataclass(frozen=True)
class Loss:
    weights: Tensor  # of each class in the cross-entropy
    smoothing: float
    dice: float

    def __call__(self, heads: Sequence[Tensor], masks: Tensor) -> Tensor:
        """`heads` are the logits of the main head and of any auxiliary one, at any size. With no label it is 0."""
        labelled, classes = masks != IGNORED, masks.long().clamp(min=0)
        weights = self.weights[classes] * labelled / labelled.sum().clamp(min=1)
        loss = weights.new_zeros(())
        for index, logits in enumerate(heads):
            logs = F.log_softmax(upsample_by_products(logits, masks.shape[1:]), 1)
            right = logs.gather(1, classes[:, None])[:, 0]
            # As in classification, a pixel's weight is that of its own class, whatever smoothing adds.
            smoothed = right.lerp(logs.mean(1), self.smoothing) if self.smoothing else right
            loss = loss - (AUXILIARY if index else 1) * (weights * smoothed).sum()
            if self.dice and not index:
                loss = loss + self.dice * _dice(logs, right, classes, labelled)
        return loss


def _dice(logs: Tensor, right: Tensor, classes: Tensor, labelled: Tensor) -> Tensor:
    """One minus the soft Dice of the whole batch, averaged over the classes that it holds."""

    def by_class(values: Tensor) -> Tensor:
        return values.new_zeros(logs.shape[1]).index_add(0, classes.flatten(), values.flatten())

    counted = labelled.to(logs.dtype)
    true, overlap = by_class(counted), by_class(right.exp() * counted)
    predicted = (logs.exp() * counted[:, None]).sum((0, 2, 3))
    present = true > 0
    return torch.where(present, 1 - (2 * overlap + 1) / (true + predicted + 1), 0).sum() / present.sum().clamp(min=1)


def class_weights(choice: str | dict[str, float], classes: Sequence[str], pixels: np.ndarray) -> Tensor:
    """Weights averaging 1 over the pixels. Balanced ones use the square root, since shares can differ 10,000-fold."""
    weights = named_weights(choice, classes) if isinstance(choice, dict) else np.ones(len(classes))
    if choice == "balanced":
        weights = np.maximum(pixels, 1) ** -0.5
    return torch.from_numpy(weights / np.average(weights, weights=np.maximum(pixels, 1))).float()
