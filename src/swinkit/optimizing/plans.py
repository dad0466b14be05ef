"""What runs when a precision is asked for: that precision, or a faster one that is at least as exact."""

from typing import NamedTuple

import torch

from swinkit._device import pick_device
from swinkit._errors import UsageError
from swinkit.ops import cpu
from swinkit.ops.cpu.builds import BUILDS, lacks_bf16
from swinkit.ops.cpu.library import Library

PRECISIONS = ("fp32", "bf16", "int8")


class Plan(NamedTuple):
    asked: str
    precision: str  # the one that runs
    device: torch.device
    kernel: Library | None  # None leaves the layers to torch, under autocast if the precision is bf16
    instructions: str

    @property
    def notice(self) -> str | None:
        if self.precision == self.asked:
            return None
        return f"{self.asked} is no faster on this CPU, so the model runs in {self.precision}."


def plan_for(precision: str, device: str | torch.device | None) -> Plan:
    """With no device, int8 runs on the CPU and the others on the best device at hand."""
    asked = str(precision).lower()
    if asked not in PRECISIONS:
        raise UsageError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}.")
    if asked == "int8" and str(device or "auto").lower().partition(":")[0] not in ("auto", "cpu"):
        raise UsageError(f"int8 runs only on a CPU, not on {device}. Leave the device out, or use bf16.")
    chosen = pick_device("cpu" if asked == "int8" else device)
    if chosen.type != "cpu":
        return Plan(asked, asked, chosen, None, "torch")

    kernel = cpu.active_kernel()
    if asked == "int8" and kernel is None:
        raise UsageError(
            "int8 needs swinkit's CPU kernel, which is not in use. Unset SWINKIT_KERNEL if it is set; otherwise "
            "install swinkit again on a machine with GCC or Clang."
        )
    if asked == "bf16" and kernel and lacks_bf16(kernel.name):
        return Plan(asked, asked, chosen, None, "torch")
    instructions = BUILDS[kernel.name].instructions if kernel else {}
    for candidate in (asked, "fp32"):
        if candidate in instructions:
            return Plan(asked, candidate, chosen, kernel, instructions[candidate])
    # With no kernel, nothing has asked the processor whether it has bf16, so the user is trusted.
    return Plan(asked, "fp32" if kernel else asked, chosen, None, "torch")


def describe_precisions(device: torch.device) -> dict[str, dict[str, str] | None]:
    """For each precision, the one that runs on this device and its instructions; None if it is refused."""

    def describe(precision: str) -> dict[str, str] | None:
        try:
            plan = plan_for(precision, device)
        except UsageError:
            return None
        return {"runs": plan.precision, "instructions": plan.instructions}

    return {precision: describe(precision) for precision in PRECISIONS}
