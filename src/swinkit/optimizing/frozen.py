"""The model that `optimize` returns."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from swinkit import ops
from swinkit._device import pick_device
from swinkit._errors import UsageError
from swinkit._log import log
from swinkit.models import Network
from swinkit.models.checksum import checksum_of
from swinkit.optimizing.graphs import prepare_for_cuda
from swinkit.optimizing.packing import pack_layers
from swinkit.optimizing.plans import Plan

_METHODS = ("features", "embed", "flat")  # called like `forward`
_ATTRIBUTES = (
    *("task", "config", "labels", "label_ids", "palette", "multi_label"),
    *("preprocessing", "source", "image_record"),
)
_BACKBONE_ATTRIBUTES = ("feature_channels", "feature_strides")


class Unchangeable(nn.Module):
    """Refuses all that packed weights cannot do."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan, self.training = plan, False

    def check_inference(self, *args: Any) -> None:
        if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in args):
            refuse("take gradients")
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            refuse("export")

    def _empty(self) -> Tensor:
        return torch.empty(0, dtype=torch.float32, device=self.plan.device)

    def autocast(self) -> AbstractContextManager[Any]:
        """The layers are called inside this."""
        on_torch = self.plan.kernel is None and self.plan.precision == "bf16"
        return torch.autocast(self.plan.device.type, torch.bfloat16, enabled=on_torch)

    def extra_repr(self) -> str:
        return f"{self.precision} on {self.plan.device} ({self.plan.instructions})"

    def train(self, mode: bool = True) -> Self:
        return refuse("train") if mode else self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        return self.train(requires_grad)

    def state_dict(self, *_: Any, **__: Any) -> NoReturn:
        refuse("save")

    def _load_from_state_dict(self, *_: Any) -> NoReturn:
        refuse("load weights")

    def __reduce_ex__(self, _: Any) -> NoReturn:
        refuse("save")  # the packed weights suit only this processor

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `to`, `cuda` and `half` call."""
        before = self._empty()
        after = fn(before)
        return self if (after.device, after.dtype) == (before.device, before.dtype) else refuse("change device or type")


class Frozen(Unchangeable):
    """A model for inference only. It is called like the model that it was made from, and has its labels and config."""

    def __init__(self, model: Network, plan: Plan, checksum: int) -> None:
        super().__init__(plan)
        self.model = model
        self.checksum = checksum  # of the weights before they were packed

    @property
    def precision(self) -> str:
        """The precision that runs, which is the one asked for unless this CPU has a faster one."""
        return self.plan.precision

    def check_request(self, precision: str | None, device: str | torch.device | None) -> None:
        """Refuse a precision or a device that this copy was not made for."""
        if precision not in (None, self.plan.asked, self.plan.precision):
            refuse(f"run in {precision}")
        if device not in (None, "auto") and torch.empty(0, device=pick_device(device)).device != self._empty().device:
            refuse(f"run on {device}")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._infer(self.model, *args, **kwargs)

    def _infer(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.check_inference(*args)
        with torch.no_grad(), self.autocast():
            outputs = method(*args, **kwargs)
        return tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, outputs)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return partial(self._infer, getattr(self.model, name))
        if name in _ATTRIBUTES or name in _BACKBONE_ATTRIBUTES:
            return getattr(self.model, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _ATTRIBUTES:
            setattr(self.model, name, value)
        else:
            super().__setattr__(name, value)

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def losses(self, *_: Any) -> NoReturn:
        refuse("train")


def freeze(model: Network, plan: Plan) -> Frozen:
    """`model` is changed, and must not be used afterwards."""
    if plan.notice:
        log.warning(plan.notice)
    checksum = checksum_of(model)
    model.to(plan.device, torch.float32).eval().requires_grad_(False)
    if plan.kernel:
        pack_layers(model, plan.kernel, plan.precision)
    elif ops.kernel_name(plan.device) == "triton":
        prepare_for_cuda(model, plan.precision, plan.device)
    return Frozen(model, plan, checksum)


def refuse_frozen(model: object, action: str) -> None:
    if isinstance(model, nn.Module) and any(isinstance(module, Unchangeable) for module in model.modules()):
        refuse(action)


def refuse(action: str) -> NoReturn:
    raise UsageError(f"This model is a frozen copy from swinkit.optimize. To {action}, use the original model.")
