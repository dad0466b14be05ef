"""The nested settings of an OpenMMLab config: looking one up, and finding those that differ from what we compute."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from swinkit._validation import validate

# Settings that only training reads, or that change no result. So do all whose names start with "loss_".
_IGNORED = {
    *("_delete_", "_scope_", "init_cfg", "train_cfg", "pretrained", "pretrain_style", "pretrain_img_size"),
    *("convert_weights", "frozen_stages", "with_cp", "use_checkpoint", "requires_grad", "momentum", "inplace"),
    *("drop_rate", "attn_drop_rate", "drop_path_rate", "dropout", "dropout_ratio", "ignore_index", "sampler"),
    *("reg_decoded_bbox", "stage_loss_weights", "use_torchvision", "use_box_type", "split_thr", "ctr_clamp"),
}
# The defaults of OpenMMLab's classes, for settings that a description or a file may leave out. Any other's is None.
_DEFAULTS: dict[str, Any] = {
    "qkv_bias": True,
    "patch_norm": True,
    "eps": 1e-5,
    "affine": True,
    "end_level": -1,
    "add_extra_convs": False,
    "relu_before_extra_convs": False,
    "no_norm_on_lateral": False,
    "scale_major": True,
    "center_offset": 0,
    "clip_border": True,
    "add_ctr_clamp": False,
    "target_means": (0, 0, 0, 0),
    "target_stds": (1, 1, 1, 1),
    "aligned": True,
    "pool_mode": "avg",
    "sampling_ratio": 0,
    "finest_scale": 56,
    "with_avg_pool": False,
    "with_cls": True,
    "with_reg": True,
    "predict_box_type": "hbox",
    "cls_predictor_cfg": {"type": "Linear"},
    "reg_predictor_cfg": {"type": "Linear"},
    "predictor_cfg": {"type": "Conv"},
    "class_agnostic": False,
    "use_sigmoid": False,
    "min_bbox_size": 0,
    "nms_across_levels": False,
    "align_corners": False,
}


class OneOf(tuple):
    """In a description: spellings of one setting. All are read, and the first is written."""

    def __new__(cls, *spellings: Any) -> "OneOf":
        return super().__new__(cls, spellings)


@dataclass(frozen=True)
class Free:
    """In a description: a setting that changes nothing, or that the tensors show. It is written unless it is None."""

    value: Any = None


BATCH_NORM = {"type": OneOf("BN", "BN2d", "SyncBN", "MMSyncBN")}


@dataclass(frozen=True)
class Settings:
    """A part of a config. It is empty for a file that has none."""

    value: Any = None
    path: str = ""

    def __bool__(self) -> bool:
        return bool(self.value)

    def __getitem__(self, path: str) -> "Settings":
        """By dotted names and indices. One dict stands for every stage of a cascade, and a list for its first."""
        value = self.value
        for name in path.split("."):
            if isinstance(value, list | tuple):
                index = int(name) if name.isdecimal() else 0
                value = value[index] if index < len(value) else None
            if not name.isdecimal():
                value = value.get(name) if isinstance(value, dict) else None
        return Settings(value, f"{self.path}.{path}".lstrip("."))

    def get(self, path: str, default: Any, hint: Any = None) -> Any:
        """A setting of the type `hint`, or else of the default's type."""
        return self[path].checked(default, hint or type(default))

    def checked(self, default: Any, hint: Any) -> Any:
        return default if self.value is None else validate(self.path, self.value, hint)

    def differences(self, described: Any, is_partial: bool = False) -> Iterator[str]:
        """Each setting that is not as described, as `path=value`. A partial config inherits those that it lacks."""
        found = self.value
        if isinstance(described, dict | list) and _are_dicts(found) and _are_dicts(described):
            if isinstance(found, dict) and isinstance(described, dict):
                yield from self._differing_keys(described, is_partial)
                return
            lengths = {len(each) for each in (found, described) if not isinstance(each, dict)}
            if len(lengths) > 1:
                yield f"{self.path} of {len(found)} stages"
            for index in map(str, range(min(lengths))):
                yield from self[index].differences(Settings(described)[index].value, is_partial)
        elif not _matches(found, described):
            yield f"{self.path}={Settings(found)['type'].value or found!r:.80}"

    def _differing_keys(self, described: dict[str, Any], is_partial: bool) -> Iterator[str]:
        found = self.value
        if "type" in found and not _matches(found["type"], described.get("type", found["type"])):
            yield f"{self.path}.type={found['type']!r:.80}"
            return
        is_loss = self.path.rpartition(".")[2].startswith("loss_")
        for name in dict.fromkeys([*found, *described]):
            is_ignored = is_loss or name in _IGNORED or name == "type" or str(name).startswith("loss_")
            is_known = name in found or (name in _DEFAULTS and not is_partial)
            if is_known and (name in described or not is_ignored):
                own = Settings(found.get(name, _DEFAULTS.get(name)), f"{self.path}.{name}")
                yield from own.differences(described.get(name, _DEFAULTS.get(name)), is_partial)


def as_written(described: Any) -> Any:
    """A description as plain settings."""
    if isinstance(described, OneOf):
        return as_written(described[0])
    if isinstance(described, Free):
        return described.value
    if isinstance(described, dict):
        return {name: as_written(value) for name, value in described.items() if value != Free()}
    return [as_written(item) for item in described] if isinstance(described, list) else described


def _are_dicts(value: Any) -> bool:
    """One dict, or a list of them."""
    items = value if isinstance(value, list | tuple) else [value]
    return len(items) > 0 and all(isinstance(item, dict) for item in items)


def _matches(found: Any, described: Any) -> bool:
    if isinstance(described, Free):
        return True
    if isinstance(described, OneOf):
        return any(_matches(found, each) for each in described)
    if isinstance(found, list | tuple) and isinstance(described, list | tuple):
        return len(found) == len(described) and all(map(_matches, found, described))
    if isinstance(found, float) and isinstance(described, int | float):
        return math.isclose(found, described, rel_tol=1e-6)
    return bool(found == described)
