"""Random numbers for augmentation, from torch's global generator, which the training loop seeds."""

import torch


def uniform(low: float = 0.0, high: float = 1.0) -> float:
    return low + (high - low) * torch.rand(()).item()


def randint(count: int) -> int:
    return int(torch.randint(count, ()))
