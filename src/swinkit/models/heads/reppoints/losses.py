"""The focal losses of the class scores, the corner heat maps and the foreground maps. Each takes logits."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss


def quality_focal_loss(logits: Tensor, quality: Tensor) -> Tensor:
    """Summed. A score learns its box's IoU, or 0 for a wrong class (Li et al. 2020)."""
    errors = F.binary_cross_entropy_with_logits(logits, quality, reduction="none")
    return (errors * (logits.sigmoid() - quality).square()).sum()


def gaussian_focal_loss(logits: Tensor, heat: Tensor) -> Tensor:
    """Summed. Cells with a heat of 1 are positives, and the rest count less the warmer they are (Law and Deng 2018)."""
    is_peak = heat == 1
    errors = sigmoid_focal_loss(logits, is_peak.float(), alpha=-1)
    return (errors * torch.where(is_peak, 1, (1 - heat) ** 4)).sum()


def foreground_loss(logits: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean over the positives, whose `weights` are above 0, plus the negatives' sum for each positive."""
    inside = weights > 0
    shares = torch.where(inside, weights / weights.sum(), 1 / inside.sum().clamp(min=1))
    return (sigmoid_focal_loss(logits, inside.float()) * shares).sum()
