"""Exporting a regressor."""

from typing import Any

from torch import Tensor

from swinkit.data.preprocess import ImageLoader
from swinkit.tasks.exportable import ExportRules

_AGREES_WITHIN = 0.05  # of the float model's value


class Export(ExportRules):
    def output_names(self, model: Any) -> list[str]:
        return ["values"]

    def unlabelled_input(self, loader: ImageLoader, path: str, fixed_size: bool) -> Tensor:
        return loader.prepare(path)

    def agreement(self, model: Any, exact: Tensor, quantised: Tensor) -> Tensor:
        return (exact - quantised).abs() <= _AGREES_WITHIN * exact.abs()
