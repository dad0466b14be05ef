"""Reads what `torch.save` wrote, without running any code in it.

`weights_only=True` rejects a training checkpoint that has a config object beside its weights. This unpickler imports
nothing: the few names that rebuild tensors map to functions here, and every other name to an inert placeholder.
"""

import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor

from swinkit._log import log
from swinkit.weights.checkpoint import State, Unusable, listing


class _Placeholder(dict):
    """Stands in for any class, function or object. Items and attributes are kept, since weights may be among them."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any) -> "_Placeholder":
        return _Placeholder()

    def append(self, item: Any) -> None:
        pass

    extend = add = append


def _tensor(storage: Any, offset: int, size: tuple, stride: tuple, *ignored: Any) -> Tensor:
    return torch.empty(0, dtype=storage.dtype).set_(storage._untyped_storage).as_strided(size, stride, offset)


def _tensor_of_type(storage: Any, offset: int, size: tuple, stride: tuple, *rest: Any) -> Tensor:
    """Newer types, such as uint16 and float8, are stored as bytes with the type beside them."""
    _requires_grad, _hooks, dtype, *_ = rest
    return _tensor(SimpleNamespace(dtype=dtype, _untyped_storage=storage._untyped_storage), offset, size, stride)


_KNOWN: dict[tuple[str, str], Any] = {
    **{("torch", name): value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
    ("torch.storage", "UntypedStorage"): SimpleNamespace(dtype=torch.uint8),  # all that torch.load asks of it
    ("torch._utils", "_rebuild_tensor_v3"): _tensor_of_type,
    ("torch._utils", "_rebuild_tensor"): _tensor,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *ignored: tensor,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda tensor, *ignored: tensor,
    ("torch._tensor", "_rebuild_from_type_v2"): lambda rebuild, kind, args, state: rebuild(*args),
}


class _Unpickler(pickle._Unpickler):  # the Python class, whose opcodes can be replaced
    def find_class(self, module: str, name: str) -> Any:
        return _KNOWN.get((module, name), _Placeholder)

    def _build(self: Any) -> None:
        """Replaces the BUILD opcode, which could set attributes on any object, even a function or a class."""
        attributes = self.stack.pop()
        if isinstance(self.stack[-1], _Placeholder) and isinstance(attributes, dict):
            self.stack[-1].update(attributes)

    dispatch: ClassVar = {**pickle._Unpickler.dispatch, pickle.BUILD[0]: _build}


_PICKLE: Any = SimpleNamespace(
    __name__=__name__, Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load()
)


def read(path: Path) -> tuple[State, dict[str, Any]]:
    """The state dict with the most layers, however deeply it is nested, and the file's `meta`.

    On a tie, an EMA copy loses.
    """
    with path.open("rb") as file:
        try:
            names = zipfile.ZipFile(file).namelist() if zipfile.is_zipfile(file) else []
            if any(name.endswith("constants.pkl") for name in names):  # torch.load would hand it to torch.jit.load
                raise Unusable("it is a TorchScript program. Save the model's state_dict() instead.")
            file.seek(0)
            contents = torch.load(file, "cpu", _PICKLE, weights_only=False)
            found = dict(_states(contents, "", set()))
        except Unusable:
            raise
        except Exception as error:  # a damaged pickle can raise anything
            raise Unusable("it is not a PyTorch or safetensors checkpoint, or it is cut off.") from error
    if not found:
        raise Unusable("it holds no named tensors.")
    layers = {place: sum(key.endswith("weight") for key in state) for place, state in found.items()}
    chosen, *others = sorted(found, key=lambda place: (-layers[place], "ema" in place.lower()))
    if skipped := [place for place in others if layers[place]]:
        log.warning(f"{path.name} holds several sets of weights. Took {chosen}, and left {listing(skipped)}.")
    meta = contents.get("meta") if isinstance(contents, dict) else None
    return found[chosen], meta if isinstance(meta, dict) else {}


def _states(value: Any, place: str, seen: set[int]) -> Iterator[tuple[str, State]]:
    """Each state dict inside `value`, with the path of keys that leads to it. `place` is the path to `value`."""
    if not isinstance(value, dict | list | tuple) or id(value) in seen:
        return
    if isinstance(value, dict) and "_modules" in value:
        yield place, dict(_parameters(value, "", seen))
        return
    seen.add(id(value))
    items = list(value.items() if isinstance(value, dict) else enumerate(value))
    if state := {key: item for key, item in items if isinstance(key, str) and isinstance(item, Tensor)}:
        yield place, state
    for key, item in items:
        yield from _states(item, f"{place}/{key}" if place else str(key), seen)


def _parameters(module: dict, prefix: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    """The tensors of a module that was pickled whole."""
    seen.add(id(module))
    # The only buffer that is needed: a Swin V2's window sizes are inferred from it.
    buffers = {"relative_coords_table": module["_buffers"].get("relative_coords_table")}
    for name, tensor in (*module["_parameters"].items(), *buffers.items()):
        if isinstance(tensor, Tensor):
            yield prefix + name, tensor
    for name, child in module["_modules"].items():
        if child is not None and id(child) not in seen:
            yield from _parameters(child, f"{prefix}{name}.", seen)
