"""`swinkit.optimize`."""

import copy
import os
from typing import Any

import torch
from torch import nn

from swinkit import weights
from swinkit.integrations.freezing import freeze_foreign
from swinkit.models import Network
from swinkit.optimizing import freeze, plan_for, refuse_frozen
from swinkit.weights.checkpoint import unwrap


def optimize(
    model: nn.Module | str | os.PathLike[str], precision: str = "fp32", *, device: str | torch.device | None = None
) -> Any:
    """A frozen copy of a model, or of whatever `load` takes, for inference in int8, bf16 or fp32.

    On a CPU its weights are rounded and packed once, with no calibration. The copy is called like the model, and
    `predict`, `embed` and `evaluate` take it. It stays on the model's device, but int8 always runs on the CPU.

    The copy of another library's model keeps its class, and has only its Swin blocks and patch merging packed.
    """
    refuse_frozen(model, "choose another precision")
    if isinstance(model, str | os.PathLike):
        plan = plan_for(precision, device or "cpu")
        return freeze(weights.load(model), plan)
    is_foreign = isinstance(model, nn.Module) and not any(isinstance(module, Network) for module in model.modules())
    source = model if is_foreign else unwrap(model)
    if device is None and str(precision).lower() != "int8":
        device = next(source.parameters(), torch.empty(0)).device
    plan = plan_for(precision, device)
    source = copy.deepcopy(source)
    return freeze(source, plan) if isinstance(source, Network) else freeze_foreign(source, plan)
