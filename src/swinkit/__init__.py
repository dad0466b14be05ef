"""Swin Transformer and ViT: any checkpoint, any image size."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from swinkit._errors import SwinkitError

if TYPE_CHECKING:
    from swinkit.verbs.check import check
    from swinkit.verbs.compare import compare
    from swinkit.verbs.convert import convert
    from swinkit.verbs.embed import embed
    from swinkit.verbs.evaluate import evaluate
    from swinkit.verbs.explain import explain
    from swinkit.verbs.export import export
    from swinkit.verbs.info import info
    from swinkit.verbs.load import load
    from swinkit.verbs.optimize import optimize
    from swinkit.verbs.patch import patch, unpatch
    from swinkit.verbs.predict import predict
    from swinkit.verbs.train import train
    from swinkit.verbs.transform import transform
    from swinkit.weights import create, save

__all__ = [
    "SwinkitError",
    "check",
    "compare",
    "convert",
    "create",
    "embed",
    "evaluate",
    "explain",
    "export",
    "info",
    "load",
    "optimize",
    "patch",
    "predict",
    "save",
    "train",
    "transform",
    "unpatch",
]


def __getattr__(name: str) -> Any:
    """Import a verb on first use, so that `swinkit --help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'swinkit' has no attribute {name!r}")
    home = {"create": "weights", "save": "weights", "unpatch": "verbs.patch"}.get(name, f"verbs.{name}")
    return getattr(import_module(f"swinkit.{home}"), name)


def __dir__() -> list[str]:
    return __all__
