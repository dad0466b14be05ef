"""A checkpoint from another library, on its way in."""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from swinkit.models import Preprocessing
from swinkit.weights.checkpoint import State, Unusable
from swinkit.weights.overrides import Overrides


@dataclass(frozen=True)
class Metadata:
    """What a library's config files say about the weights beside them. A bare file has none of it."""

    fields: dict[str, Any] = field(default_factory=dict)  # of the backbone's config
    head_fields: dict[str, Any] = field(default_factory=dict)  # of a segmenter's or a detector's config
    window: tuple[int, ...] | None = None  # Swin V2's, before it is cut to each stage's map
    preprocessing: Preprocessing | None = None
    labels: tuple[str, ...] | None = None
    label_ids: tuple[str, ...] | None = None
    multi_label: bool = False


@dataclass(frozen=True)
class Source:
    name: str  # for messages
    tensors: State  # under the library's names
    metadata: Metadata
    overrides: Overrides  # used here only where they tell what the file cannot
    meta: dict[str, Any] = field(default_factory=dict)  # what a pickled file has under that key, as OpenMMLab's do

    def describe_normalisation(self, guess: Preprocessing) -> list[str]:
        """For a warning: the guessed mean and std, but for those that the user gave."""
        return [f"{name} {getattr(guess, name)}" for name in ("mean", "std") if getattr(self.overrides, name) is None]


class MissingTensor(Exception):
    """A tensor that the architecture is inferred from is absent or misshapen. The argument is its key."""


@dataclass
class Renamed:
    """A source's backbone under our names, from which its config is inferred."""

    source: Source
    state: State = field(default_factory=dict)
    buffers: State = field(default_factory=dict)  # derived tensors that some libraries store, and we do not
    original_keys: dict[str, str] = field(default_factory=dict)  # by our key
    assumptions: list[str] = field(default_factory=list)  # each completes "assumed ..." in a warning

    def count(self, pattern: str) -> int:
        """How many numbered layers there are, where the pattern's first group is the number."""
        return max((int(match[1]) + 1 for key in self.state if (match := re.match(pattern, key))), default=0)

    def transformer_fields(self, first_stage: str) -> dict[str, Any]:
        """The config fields that Swin and ViT share. `first_stage` is a pattern for the start of its keys."""
        stem = self.state.get("patch_embed.proj.weight")
        if stem is None or stem.ndim != 4 or not stem.numel():
            raise MissingTensor("patch_embed.proj.weight")
        width = vote(self.state, rf"{first_stage}blocks\.\d+\.(norm.\.\w+|attn\.proj\.bias)") or len(stem)
        hidden = vote(self.state, rf"{first_stage}blocks\.\d+\.mlp\.fc1\.\w+") or 4 * width
        return {
            "in_channels": stem.shape[1],
            "patch_size": stem.shape[2],
            "width": width,
            # Half a unit keeps `int(width * ratio)` from falling short where the ratio has no exact float.
            "mlp_ratio": hidden / width if int(width * (hidden / width)) == hidden else (hidden + 0.5) / width,
            "num_classes": vote(self.state, r"head\.weight") or vote(self.state, r"head(_dist)?\.\w+") or 0,
            "qkv_bias": any(re.search(r"\.attn\.(qkv|[qv])[._]bias$", key) for key in self.state),
        }

    def size_from_positions(self, patch: int, prefix: int) -> tuple[int, int]:
        """The image size that the absolute positions are for. `prefix` counts those of class tokens."""
        positions, size = self.state.get("pos_embed"), self.source.overrides.size
        if positions is None or positions.ndim != 3:
            raise MissingTensor("pos_embed")
        count = positions.shape[1] - prefix
        if size and count == math.ceil(size[0] / patch) * math.ceil(size[1] / patch):
            return size
        if side := exact_sqrt(count):
            return side * patch, side * patch
        raise Unusable(
            f"{self.original_keys['pos_embed']} has {count} positions, which is no square grid. "
            "If it was made for another shape of image, give that as `size`."
        )


def vote(state: State, pattern: str, measure: Callable[[Tensor], int | None] = len, divides: int = 0) -> int | None:
    """The commonest measure of the tensors whose keys match, among those that divide `divides`.

    With a majority, one misshapen tensor is reported as such, instead of making all the others look wrong.
    """
    measures = (measure(tensor) for key, tensor in state.items() if re.fullmatch(pattern, key) and tensor.ndim)
    votes = Counter(value for value in measures if value and divides % value == 0)
    return votes.most_common(1)[0][0] if votes else None


def exact_sqrt(count: int) -> int | None:
    return math.isqrt(count) if count > 0 and math.isqrt(count) ** 2 == count else None
