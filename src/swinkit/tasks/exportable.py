"""What `export` needs from a task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from swinkit.data.preprocess import ImageLoader


class ExportRules(ABC):
    """How to trace a task's model, verify the file and calibrate it. The defaults suit a model with one output."""

    verify_with: Mapping[str, float] = {}  # the values of some of the constants while the file is verified

    def constants(self, model: Any) -> dict[str, float]:
        """The scalars that `forward` takes. The file holds these values, and `Exported` can replace them."""
        return {}

    def output_names(self, model: Any) -> list[str]:
        return ["logits" if model.config.num_classes else "embedding"]

    def forward(self, model: Any, x: Tensor, *constants: Tensor) -> Any:
        """The call that is traced. It returns only tensors."""
        return model(x)

    def reference(self, model: Any, x: Tensor) -> Any:
        """What the file should give, in the form that `Exported` returns."""
        return model(x)

    def error(self, expected: Any, actual: Any, precision: str) -> tuple[float, float]:
        """The file's error, and the scale that the tolerance is a share of."""
        return float((expected - actual).abs().max()), max(float(expected.abs().max()), 1e-6)

    @abstractmethod
    def unlabelled_input(self, loader: ImageLoader, path: str, fixed_size: bool) -> Tensor:
        """A typical input, (C, H, W), from an image that has no labels. With `fixed_size` it fits the model's size."""

    @abstractmethod
    def agreement(self, model: Any, exact: Any, quantised: Any) -> Tensor:
        """For each of one image's answers, such as its label or a pixel's class, whether both outputs give it."""
