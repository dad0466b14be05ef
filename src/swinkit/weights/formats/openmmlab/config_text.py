"""The config that a checkpoint stores as Python text. It is parsed, and never run."""

import ast
import operator
import warnings
from dataclasses import dataclass
from typing import Any

from swinkit.weights.checkpoint import Unusable

MAX_CHARACTERS = 2**22  # LVIS's, with 1,203 class names in each of its data sets, has a tenth of this
_MAX_VALUES = 2**22  # once each variable is replaced by its value
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
# Earlier names of settings.
_RENAMED = {
    "embed_dim": "embed_dims",
    "ape": "use_abs_pos_embed",
    "img_scale": "scale",
    "iou_thr": "iou_threshold",
    "out_size": "output_size",
    "sample_num": "sampling_ratio",
}


@dataclass(frozen=True)
class Computed:
    """A value that only running the text would give. It is an error only where that value is needed."""

    source: str

    def __repr__(self) -> str:
        return f"<{self.source}, which swinkit does not run>"


def parse(text: str) -> dict[str, Any]:
    """The variables that the text sets, with each setting under its latest name."""
    if len(text) > MAX_CHARACTERS:
        raise Unusable(f"its config has over {MAX_CHARACTERS:,} characters.")
    try:
        with warnings.catch_warnings(action="ignore"):  # mmcv writes Windows paths with their backslashes unescaped
            return _Reader().read(ast.parse(text))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise Unusable(f"its config is not valid Python ({error!s:.100}).") from error


def to_text(config: dict[str, Any]) -> str:
    return "".join(f"{name} = {value!r}\n" for name, value in config.items())


class _Reader:
    def __init__(self) -> None:
        self.variables: dict[str, Any] = {}
        self.sizes: dict[str, int] = {}
        self.size = 0

    def read(self, module: ast.Module) -> dict[str, Any]:
        for statement in module.body:
            if isinstance(statement, ast.Assign) and all(isinstance(each, ast.Name) for each in statement.targets):
                before, value = self.size, self._value(statement.value)
                for name in map(ast.unparse, statement.targets):
                    self.variables[name], self.sizes[name] = value, self.size - before
            else:  # it may change any variable that it names
                names = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
                self.variables |= dict.fromkeys(names, Computed(_source(statement)))
        return self.variables

    def _value(self, node: ast.expr) -> Any:
        self.size += self.sizes.get(node.id, 1) if isinstance(node, ast.Name) else 1
        if self.size > _MAX_VALUES:
            raise Unusable(f"its config has over {_MAX_VALUES:,} values.")
        try:
            return self._evaluate(node)
        except (ArithmeticError, LookupError, TypeError):
            return Computed(_source(node))

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.variables[name]
            case ast.List(items) | ast.Tuple(items):
                return tuple(map(self._value, items))
            case ast.Dict(keys, values):
                return self._settings([key and self._value(key) for key in keys], values)
            case ast.Call(ast.Name("dict"), [], keywords):
                return self._settings([each.arg for each in keywords], [each.value for each in keywords])
            case ast.Subscript(container, index):
                return self._value(container)[self._value(index)]
            case ast.UnaryOp(ast.USub(), operand):
                return -self._value(operand)
            case ast.BinOp(left, operation, right):
                operands = self._value(left), self._value(right)
                if all(isinstance(each, int | float) for each in operands):
                    return _ARITHMETIC[type(operation)](*operands)
        raise TypeError

    def _settings(self, names: list[Any], nodes: list[ast.expr]) -> dict[Any, Any]:
        """A name of None stands for `**`."""
        settings: dict[Any, Any] = {}
        for name, value in zip(names, map(self._value, nodes), strict=True):
            settings |= {**value} if name is None else {_RENAMED.get(name, name): value}
        return _modernised(settings)


def _modernised(settings: dict[Any, Any]) -> dict[Any, Any]:
    """For the changes between versions that are more than a name."""
    if isinstance(kind := settings.get("type"), str) and kind.startswith(("mmdet.", "mmseg.", "mmcv.", "torch.")):
        settings["type"] = kind.rpartition(".")[2]
    if "nms_thr" in settings:
        settings.setdefault("nms", {"type": "nms", "iou_threshold": settings.pop("nms_thr")})
    for old in ("max_num", "nms_post") if "nms_pre" in settings else ():
        if old in settings:
            settings.setdefault("max_per_img", settings.pop(old))
    if not settings.pop("extra_convs_on_inputs", True) and settings.get("add_extra_convs") is True:
        settings["add_extra_convs"] = "on_output"
    return settings


def _source(node: ast.AST) -> str:
    return f"{' '.join(ast.unparse(node).split()):.40}"
