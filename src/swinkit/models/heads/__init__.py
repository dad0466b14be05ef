"""The heads of segmenters and detectors. Each file has one head's config, defaults and modules; see `base.py`."""

from importlib import import_module
from typing import Any, NamedTuple

from swinkit._validation import require
from swinkit.models.backbones.base import BackboneConfig
from swinkit.models.heads.base import DenseConfig


class Head(NamedTuple):
    """A head's file is imported when it is first used, since detectors need torchvision, which takes seconds."""

    task: str
    module: str
    config: str


HEADS = {
    "upernet": Head("segment", "upernet", "UperNetConfig"),
    "rcnn": Head("detect", "rcnn", "RCNNConfig"),
    "cascade": Head("detect", "rcnn", "RCNNConfig"),
    "atss": Head("detect", "atss", "ATSSConfig"),
    "reppoints-v2": Head("detect", "reppoints.head", "RepPointsConfig"),
    "sparse-rcnn": Head("detect", "sparse_rcnn", "SparseRCNNConfig"),
}


def heads_for(task: str) -> list[str]:
    return [name for name, head in HEADS.items() if head.task == task]


def config_class(task: str, name: Any) -> type[DenseConfig]:
    require(name in heads_for(task), f"head must be one of {', '.join(heads_for(task))}, not {name!r:.60}")
    return getattr(import_module(f"{__name__}.{HEADS[name].module}"), HEADS[name].config)


def dense_config(head: str, backbone: BackboneConfig, num_classes: int, *, light: bool = False, **fields: Any) -> Any:
    """The config of a head on a backbone, with the Swin paper's sizes or with light ones."""
    kind = config_class(HEADS[head].task, head)
    return kind(backbone=backbone.headless(), num_classes=num_classes, **kind.defaults(head, light) | fields)
