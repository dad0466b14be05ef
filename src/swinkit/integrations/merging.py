"""Another library's patch merging, for `optimize`. Left in torch, it would eat much of what int8 gains."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from swinkit import ops
from swinkit.integrations.libraries.base import pair, signature_of
from swinkit.integrations.probe import Mismatch, compare, probing, random_copy
from swinkit.models import fusion
from swinkit.models.backbones.swin import gather_patches
from swinkit.ops import reference


class MergingAdapter:
    """OpenMMLab's gathers by `nn.Unfold`, which orders the channels differently, and also returns the new size."""

    def __init__(self, module: Any) -> None:
        self.module, self.unfolds = module, hasattr(module, "sampler")
        self.post_norm = module.norm.normalized_shape != (module.reduction.in_features,)

    @staticmethod
    def of(module: Any) -> "MergingAdapter | None":
        """None unless the module is patch merging, and passes the probe."""
        layers = module._modules.get("norm"), module._modules.get("reduction")
        if not (isinstance(layers[0], nn.LayerNorm) and isinstance(layers[1], nn.Linear)) or "forward" in vars(module):
            return None
        with suppress(Mismatch), probing():
            if fusion.are_plain(module, fusion.parts_of(module), torch.device("cpu"), torch.float32):
                MergingAdapter(random_copy(module))._check()
                return MergingAdapter(module)
        return None

    def operands(self) -> tuple[ops.Norm, ops.Linear]:
        """With the inputs in the authors' order."""

        def ordered(tensor: Tensor) -> Tensor:
            return tensor.unflatten(-1, (-1, 2, 2)).transpose(-3, -1).flatten(-3) if self.unfolds else tensor

        norm, reduction = fusion.norm(self.module.norm), fusion.linear(self.module.reduction)
        if not self.post_norm:
            norm = ops.Norm(ordered(norm.weight), ordered(norm.bias), norm.eps)
        return norm, ops.Linear(ordered(reduction.weight), reduction.bias)

    def run(self, merge: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """A map's size is in its shape, in one argument, in two, or in the module."""
        if x.ndim == 4:
            return merge(x)
        given = list(signature_of(self.module).bind(self.module, x, *args, **kwargs).arguments.values())[2:]
        size = given if len(given) == 2 else given[0] if given else self.module.input_resolution
        y = merge(x.unflatten(1, pair(tuple(size))))
        return (y.flatten(1, 2), tuple(y.shape[1:3])) if self.unfolds else y.flatten(1, 2)

    def _check(self) -> None:
        module, count = self.module, len(signature_of(self.module).parameters) - 2  # arguments after the tokens
        has_fixed_size = count == 0 and hasattr(module, "input_resolution")
        size = pair(module.input_resolution) if has_fixed_size else (3, 5)
        x = torch.randn(1, *size, module.reduction.in_features // 4, dtype=torch.float64, device="cpu")
        sizes: list[tuple[Any, ...]] = [(), (size,), size]
        arguments = (x.flatten(1, 2) if count or has_fixed_size else x, *sizes[count])

        def merge(x: Tensor) -> Tensor:
            return reference.norm_linear(gather_patches(x), *self.operands(), self.post_norm)

        compare(type(module).forward(module, *arguments), self.run(merge, *arguments))
