"""Layouts: what a library calls our tensors. One table of names serves both reading and writing.

A rule maps one of our modules or tensors to the library's. `|` separates spellings: all are read, and the first is
written. In a rule, {s} is our stage and {b} a block of it. {before}, {after}, {even} and {odd} are s - 1, s + 1, 2s and
2s + 1.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, NoReturn

from swinkit.models import BackboneConfig, Preprocessing
from swinkit.models.backbones.base import MAX_BLOCKS
from swinkit.weights.checkpoint import Checkpoint, State, Unusable
from swinkit.weights.presets import paper_preprocessing
from swinkit.weights.state_dicts.source import Renamed


def same(*names: str) -> dict[str, str]:
    """Rules for names that a library shares with us."""
    return {name: name for name in names}


BLOCK = same("norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2")


@dataclass(frozen=True, kw_only=True)
class Layout(ABC):
    """One backbone in one library. Each backbone has a subclass, which infers its config from tensors."""

    our_block: ClassVar[str]
    marker: ClassVar[str] = ".attn."  # a file holds this backbone only if one of our keys for it contains this
    max_stages: ClassVar[int] = 1
    buffers: ClassVar[tuple[str, ...]] = ()  # the ends of the keys of derived tensors

    library: str
    stem: str = "patch_embed"  # the library's first module. What stands before it in a key is a prefix
    rules: dict[str, str]  # outside the blocks
    block: str  # the library's name for a block
    block_rules: dict[str, str]
    implied_fields: dict[str, Any] = field(default_factory=dict)  # of the config, where the library has no choice
    # Where tensors differ by more than their names, these two convert them. Both take and give our names.
    to_ours: Callable[[State], State] = dict
    to_theirs: Callable[[State], State] = dict  # also run on meta tensors, to learn the library's shapes

    @abstractmethod
    def infer_config(self, renamed: Renamed) -> BackboneConfig:
        """From the tensors and the metadata. It may add tensors that the library leaves out, and note assumptions."""

    def usual_preprocessing(self, config: Any, name: str) -> Preprocessing:
        """That of the library's ImageNet weights, for a file that comes with none."""
        return paper_preprocessing(config.image_size)

    def pairs(self, depths: Sequence[int]) -> Iterator[tuple[str, str]]:
        """Our name and the library's, for all that a model with so many blocks in each stage may have."""
        for s, depth in enumerate(depths):
            numbers = {"s": s, "before": s - 1, "after": s + 1, "even": 2 * s, "odd": 2 * s + 1}
            for ours, spellings in self.rules.items():
                if s or ".downsample" not in ours:
                    yield from ((ours.format(**numbers), theirs) for theirs in spellings.format(**numbers).split("|"))
            for b in range(depth):
                our_block = self.our_block.format(b=b, **numbers)
                for their_block in self.block.format(b=b, **numbers).split("|"):
                    for ours, spellings in self.block_rules.items():
                        yield from ((f"{our_block}.{ours}", f"{their_block}.{name}") for name in spellings.split("|"))

    def write(self, checkpoint: Checkpoint, buffers: State | None = None) -> State:
        """A backbone's tensors, and any buffers, as the library stores them."""
        config = checkpoint.config.backbone
        pairs = list(self.pairs([stage.blocks for stage in config.stages(config.image_size)]))
        names = dict(reversed(pairs))
        state = {key: t.float() if t.is_floating_point() else t for key, t in checkpoint.state.items()}
        state = self.to_theirs(state) | (buffers or {})
        return {rename(key, names) or key: tensor for key, tensor in state.items()}


def rename(key: str, names: dict[str, str]) -> str | None:
    """By the rule for the tensor itself, or else by the rule for its module."""
    module, _, leaf = key.rpartition(".")
    return names.get(key) or (f"{names[module]}.{leaf}" if module in names else None)


class Match(NamedTuple):
    layout: Layout
    prefix: str  # of the backbone's keys, where it is part of a larger model
    names: dict[str, str]  # our key for each one that the layout knows


def recognise(keys: Sequence[str], layouts: Sequence[Layout]) -> Match:
    """The layout and prefix that explain the most keys. Of equals, the first layout is taken."""
    depth = 1 + max((int(n) for key in keys for n in re.findall(r"(?<=[._])\d{1,3}(?=\.)", key)), default=0)
    matches = []
    for layout in layouts:
        names = {theirs: ours for ours, theirs in layout.pairs([min(depth, MAX_BLOCKS)] * layout.max_stages)}
        stem = re.compile(rf"(.*?\.|){re.escape(layout.stem)}\.")
        prefixes = {found[1] for key in keys if (found := stem.match(key))}
        for prefix in sorted(prefixes or {""})[:8]:
            renamed = {key: rename(key[len(prefix) :], names) for key in keys if key.startswith(prefix)}
            matches.append(Match(layout, prefix, {key: ours for key, ours in renamed.items() if ours}))
    best = max(matches, key=lambda match: (len(match.names), "ema" not in match.prefix.lower(), -len(match.prefix)))
    if not any(best.layout.marker in ours for ours in best.names.values()):
        raise Unusable(
            "its keys are not those of a Swin, ViT, DINOv2 or ResNet from the authors, timm, torchvision, "
            f"transformers or OpenMMLab. The first is {next(iter(keys), None)!r:.80}."
        )
    return best


def require_fields(config: object, **needed: Any) -> None:
    """Each field must have the given value, or one of those in a list."""
    for name, choices in needed.items():
        if getattr(config, name) not in (choices if isinstance(choices, list) else [choices]):
            refuse(f"cannot express {name}={getattr(config, name)!r}")


def refuse(reason: str) -> NoReturn:
    raise Unusable(f"its class {reason}.")
