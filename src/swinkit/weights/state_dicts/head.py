"""A dense head's layout: what a library calls its tensors, and how OpenMMLab's configs describe it."""

import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch

from swinkit.models import BackboneConfig, DenseConfig
from swinkit.models.network import meta_model
from swinkit.weights.checkpoint import BACKBONE, State, check_tensors
from swinkit.weights.state_dicts.layout import rename
from swinkit.weights.state_dicts.settings import Settings


class HeadLayout(ABC):
    """All that follows the backbone. A file of this folder imports a head's module only for its type hints."""

    heads: ClassVar[tuple[str, ...]]  # its names in `HEADS`
    types: ClassVar[tuple[str, ...]]  # that a config's `model.type` may be
    marker: ClassVar[str]  # the start of a key that only its files have

    @abstractmethod
    def infer_fields(self, tensors: State, model: Settings, backbone: BackboneConfig) -> dict[str, Any]:
        """The config's fields: sizes from the library's tensors, and the rest from `model` or as published.

        The file may hold another model, so nothing here insists on a tensor or a setting. Both are checked afterwards.
        """

    @abstractmethod
    def rules(self, config: Any) -> dict[str, str]:
        """The library's name for each of our modules or tensors."""

    @abstractmethod
    def describe(self, config: Any) -> dict[str, Any]:
        """The `model` in an OpenMMLab config that computes the same, but for its backbone and data preprocessor.

        It is what is written, and a file whose config differs from it is refused. It refuses what has no description.
        """

    def to_ours(self, state: State) -> State:
        """Where tensors differ by more than their names, this and `to_theirs` convert them, under our names."""
        return state

    def to_theirs(self, state: State) -> State:
        """It is also run on meta tensors, to learn the library's shapes."""
        return state

    def read(self, tensors: State, config: DenseConfig) -> State:
        """Our tensors from the library's, none of which is the backbone's."""
        expected, rules = self.to_theirs(_without_backbone(meta_model(config).state_dict())), self.rules(config)
        names = {key: rename(key, rules) or key for key in expected}
        counters = {name: torch.tensor(0) for name in names.values() if name.endswith("num_batches_tracked")}
        tensors = counters | tensors
        check_tensors(tensors, {names[key]: tensor for key, tensor in expected.items()})
        return self.to_ours({key: tensors[name] for key, name in names.items()})

    def write(self, state: State, config: DenseConfig) -> State:
        """The inverse of `read`."""
        rules = self.rules(config)
        return {
            rename(key, rules) or key: tensor.float() if tensor.is_floating_point() else tensor
            for key, tensor in self.to_theirs(_without_backbone(state)).items()
        }


def size_of(tensors: State, key: str, default: int, axis: int = 0) -> int:
    """A tensor's length along an axis, or the default if there is no such tensor."""
    return tensors[key].shape[axis] if key in tensors and tensors[key].ndim > axis else default


def count_layers(tensors: State, prefix: str) -> int:
    """How many numbered layers follow this prefix."""
    pattern = re.compile(rf"{re.escape(prefix)}\.(\d{{1,4}})\.")
    return max((int(match[1]) + 1 for key in tensors if (match := pattern.match(key))), default=0)


def _without_backbone(state: State) -> State:
    return {key: tensor for key, tensor in state.items() if not key.startswith(BACKBONE)}
