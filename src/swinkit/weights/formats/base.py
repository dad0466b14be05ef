"""What a checkpoint format provides, and what the formats share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swinkit._log import log
from swinkit._validation import validate
from swinkit.models import BackboneConfig, SwinConfig
from swinkit.models.backbones.transformer import TransformerConfig
from swinkit.weights.checkpoint import Checkpoint, State, Unusable
from swinkit.weights.sources import Folder
from swinkit.weights.state_dicts.layout import Layout, refuse
from swinkit.weights.state_dicts.source import Metadata, Source


@dataclass(frozen=True)
class Converted:
    """A model's tensors under a library's names, and the call that builds its class there."""

    state: State
    constructor: str
    arguments: dict[str, Any]
    records: dict[str, dict[str, Any]] = field(default_factory=dict)  # a folder's JSON files, by name
    meta: dict[str, Any] | None = None  # the config and classes that a pickled file keeps beside the state dict


# Takes a checkpoint and its config. It refuses a model that the library would compute differently at the model's size.
Writer = Callable[[Checkpoint, Any], Converted]


@dataclass(frozen=True, kw_only=True)
class Format:
    layouts: Sequence[Layout]  # its names for each backbone's tensors, by which a file is also recognised
    # A segmenter or a detector, given a reader of its backbone. It gives None for any other file.
    read_whole: Callable[[Source, Callable[[Source], Checkpoint]], Checkpoint | None] | None = None
    # From a folder's config.json and the folder. It gives None for another library's config.
    read_metadata: Callable[[dict[str, Any], Folder], Metadata | None] | None = None

    writers: Mapping[str, Writer] = field(default_factory=dict)  # by a backbone's `kind`, or a head's name
    writes_files: bool = True
    file_key: str | None = None  # that a pickled file keeps the state dict under
    folder_call: Callable[[Converted, Path], str] | None = None  # the Python that opens a folder, if it writes them
    stores_multi_label: bool = False


def require_setting(record: dict[str, Any], name: str, value: Any) -> None:
    """Refuse a library's config that has another value for this setting."""
    if (record.get(name, value) or None) != value:
        raise Unusable(f"its config has {name} {record[name]!r:.60}, which swinkit's models cannot reproduce.")


def read_pretrained_windows(record: dict[str, Any], default: tuple[int, ...] | None = None) -> tuple[int, ...] | None:
    """timm and transformers write all zeros for a Swin V2 that was pretrained with its present windows."""
    sizes = validate("pretrained_window_sizes", record.get("pretrained_window_sizes", default), tuple[int, ...] | None)
    return sizes if sizes and any(sizes) else None


class Code(str):
    """An argument that is Python source, to be shown without quotes."""

    __repr__ = str.__str__


def call(function: str, *arguments: Any, **keywords: Any) -> str:
    """The Python source of a call."""
    return f"{function}({', '.join([*map(repr, arguments), *(f'{key}={value!r}' for key, value in keywords.items())])})"


def norm_layer_argument(config: TransformerConfig) -> dict[str, Code]:
    """How timm, torchvision and the authors take an unusual epsilon."""
    if config.norm_eps == config.__dataclass_fields__["norm_eps"].default:
        return {}
    return {"norm_layer": Code(f"partial(nn.LayerNorm, eps={config.norm_eps})")}


def single_window(config: SwinConfig) -> int:
    """The window to give a class that takes one for all stages, and shrinks it to each stage's map."""
    window, maps = max(config.window), config.map_sizes(config.image_size)
    shrunk = tuple(window if config.keep_shift else min(window, *sides) for sides in maps)
    if shrunk != config.window:
        refuse(f"would use windows {shrunk} at {config.image_size}, and the model's are {config.window}")
    if any(own < window and rows != columns for own, (rows, columns) in zip(shrunk, maps, strict=True)):
        refuse(f"cannot shrink a window of {window} to a square on the maps {maps}")
    return window


def attention_names(state: State) -> list[str]:
    return [key.removesuffix(".proj.weight") for key in state if key.endswith(".attn.proj.weight")]


def require_multiple(config: BackboneConfig, stride: int) -> None:
    if any(side % stride for side in config.image_size):
        refuse(f"needs sides that are multiples of {stride}, and the model's size is {config.image_size}")


def counted_from_one(count: int) -> tuple[str, ...]:
    """The mask values of a segmenter whose data keeps 0 for unlabelled pixels."""
    return tuple(str(index + 1) for index in range(count))


def require_same_shift(config: SwinConfig, library: str) -> None:
    """For a library whose backbones always keep the shift."""
    if config.keep_shift:
        return
    if min(last := config.map_sizes(config.image_size)[-1]) <= config.window[-1]:
        refuse(f"shifts even a map of {last}, and this model does not. Give a larger size, or keep_shift")
    side = config.crop_multiple
    log.warning(f"On an image with a side of {side} or less, {library} will shift where this model does not.")
