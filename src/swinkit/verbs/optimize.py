"""`swinkit.optimize`."""

import copy
import os

import torch
from torch import nn

from swinkit import weights
from swinkit.optimizing import Frozen, freeze, plan_for, refuse_frozen
from swinkit.weights.checkpoint import unwrap


def optimize(
    model: nn.Module | str | os.PathLike[str], precision: str = "fp32", *, device: str | torch.device | None = None
) -> Frozen:
    """A frozen copy of a model, or of whatever `load` takes, for inference in int8, bf16 or fp32.

    On a CPU its weights are rounded and packed once, with no calibration. The copy is called like the model, and
    `predict`, `embed` and `evaluate` take it. It stays on the model's device, but int8 always runs on the CPU.
    """
    refuse_frozen(model, "choose another precision")
    if isinstance(model, str | os.PathLike):
        plan = plan_for(precision, device or "cpu")
        return freeze(weights.load(model), plan)
    source = unwrap(model)
    if device is None and str(precision).lower() != "int8":
        device = next(source.parameters()).device
    plan = plan_for(precision, device)
    return freeze(copy.deepcopy(source), plan)
