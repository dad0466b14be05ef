"""Checks on values that come from a config file or from a caller."""

from collections.abc import Mapping
from numbers import Integral, Real
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from swinkit._errors import UsageError, suggest
from swinkit.data.preprocess import MAX_SIDE
from swinkit.models import Config, Preprocessing, SwinConfig
from swinkit.models.network import DenseConfig

T = TypeVar("T")

MAX_STAGES = 8
MAX_BLOCKS = 256
MAX_HEAD_LIST = 32  # values in a field of a head's config
MAX_HEAD_NUMBER = 10**5
_LIMITS = {
    "in_channels": 4096,
    "num_classes": 10**7,
    "image_size": MAX_SIDE,
    "mlp_ratio": 64,
    "patch_size": 256,
    "width": 16384,
    "window": 256,
    "pretrained_window": 256,
}
_HEAD_LIMITS = _LIMITS | {"pool_sizes": 256, "box_convs": 64, "box_fcs": 64, "mask_convs": 64}


def typed(name: str, value: Any, hint: Any) -> Any:
    """`value` as the type `hint`, with lists as tuples and NumPy's numbers as Python's."""
    origin, args = get_origin(hint), get_args(hint)
    if hint == Config and isinstance(value, Config):  # a backbone, which is made first
        return value
    if origin in (Union, UnionType):  # only ever `X | None`
        return None if value is None else typed(name, value, args[0])
    if origin is tuple:
        items = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(items, list | tuple) and (args[-1] is ... or len(items) == len(args)):
            return tuple(typed(name, item, args[0]) for item in items)
        wanted = "a list" if args[-1] is ... else f"{len(args)} numbers"
    elif origin is Literal:
        if type(value) is type(args[0]) and value in args:
            return value
        wanted = "one of " + ", ".join(map(str, args))
    else:
        kind, wanted = _SCALARS[hint]
        fits = isinstance(value, kind) and isinstance(value, bool) == (hint is bool)
        if fits and (hint not in (int, float) or abs(value) < 1e300):  # NaN fails too
            return hint(value)
    raise UsageError(f"{name} takes {wanted}, not {value!r:.60}.")


_SCALARS: dict[type, tuple[type, str]] = {
    bool: (bool, "true or false"),
    int: (Integral, "whole numbers"),
    float: (Real, "finite numbers"),
    str: (str, "text"),
    dict: (dict, "named values"),
}


def make(kind: type[T], fields: Mapping[str, Any]) -> T:
    """A dataclass, from fields whose names and types are checked."""
    hints = get_type_hints(kind)
    for name in fields.keys() - hints.keys():
        raise UsageError(f"{kind.__name__} has no field {name!r:.60}.{suggest(name, hints)}")
    count_stages(fields.get("depths", ()))
    return kind(**{name: typed(name, value, hints[name]) for name, value in fields.items()})


def count_stages(depths: Any) -> int:
    """Checked before a config is made, since each stage doubles a width."""
    stages = len(typed("depths", depths, tuple[int, ...]))
    if stages > MAX_STAGES:
        raise UsageError(f"A model has at most {MAX_STAGES} stages, not {stages}.")
    return stages


def each(name: str, value: Any, count: int, hint: type = int) -> tuple:
    """One number for all of `count` places, or one for each."""
    numbers = typed(name, (value,) if isinstance(value, Real | str) else value, tuple[hint, ...])  # type: ignore[valid-type]
    if len(numbers) not in (1, count):
        raise UsageError(f"{name} takes one number{f' or {count}' * (count > 1)}, not {numbers}.")
    if hint is int and min(numbers) < 1:
        raise UsageError(f"{name} takes whole numbers from 1, not {value}.")
    return numbers * (count // len(numbers))


def check_limits(config: Config | DenseConfig) -> None:
    """Far above any published model, and low enough that an absurd config is refused at once."""
    if isinstance(config, DenseConfig):
        check_limits(config.backbone)
        _check_head(config)
        return
    depths = config.depths if isinstance(config, SwinConfig) else (config.depth,)
    if sum(depths) > MAX_BLOCKS:
        raise UsageError(f"A model has at most {MAX_BLOCKS} blocks.")
    if config.norm_eps <= 0:
        raise UsageError(f"norm_eps must be above 0, not {config.norm_eps}.")
    for name, limit in _LIMITS.items():
        value = getattr(config, name, None) or 0
        if (max(value) if isinstance(value, tuple) else value) > limit:
            raise UsageError(f"{name} is at most {limit}, not {value!r:.60}.")


def _check_head(config: DenseConfig) -> None:
    for name, value in vars(config).items():
        numbers = value if isinstance(value, tuple) else (value,)
        if len(numbers) > MAX_HEAD_LIST:
            raise UsageError(f"{name} takes at most {MAX_HEAD_LIST} values, not {len(numbers)}.")
        limit = _HEAD_LIMITS.get(name, MAX_HEAD_NUMBER)
        if any(isinstance(number, int | float) and number > limit for number in numbers):
            raise UsageError(f"The head's {name} is at most {limit}, not {value!r:.60}.")


def check_preprocessing(preprocessing: Preprocessing, channels: int) -> None:
    make(Preprocessing, vars(preprocessing))
    for side in (*preprocessing.size, preprocessing.resize):
        if side is not None and not 1 <= side <= MAX_SIDE:
            raise UsageError(f"An input's sides are from 1 to {MAX_SIDE} pixels, not {side}.")
    for name in ("mean", "std", "ranges"):
        value = getattr(preprocessing, name)
        if value is not None and len(value) != channels:
            raise UsageError(f"The preprocessing's {name} has {len(value)} values for {channels} channels.")
    if min(preprocessing.std) <= 0:
        raise UsageError(f"std must be above 0, not {preprocessing.std}.")
    if any(low >= high for low, high in preprocessing.ranges or ()):
        raise UsageError(f"Each of the ranges must rise, unlike {preprocessing.ranges}.")
