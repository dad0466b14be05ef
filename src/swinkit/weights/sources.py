"""A model's files, and the tensors and JSON in them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from swinkit._errors import UsageError
from swinkit.weights import pickles
from swinkit.weights.checkpoint import State, Unusable, listing

Folder = Callable[[str], Path | None]  # a file's name to its place on disk; None where there is no such file

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
PENDING = ".pending"  # in a model's folder: whole new files that a killed `save` had not yet moved into place
SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")
MAX_JSON_BYTES = 256 * 2**20  # a config.json takes 8 bytes for each image that its model was trained on


def local_folder(path: Path) -> Folder:
    return lambda name: next(filter(Path.is_file, (path / PENDING / name, path / name)), None)


def read_weights(folder: Folder) -> State | None:
    path = next(filter(None, map(folder, WEIGHT_FILES)), None)
    if path is None:
        return None
    if path.suffix != ".json":
        return read_tensors(path)
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) and Path(s).name == s for s in shards.values()):
        raise Unusable(f"{path.name} has no `weight_map` of files beside it.")
    paths = {name: folder(name) for name in sorted(set(shards.values()))}
    if absent := [name for name, shard in paths.items() if shard is None]:
        raise Unusable(f"it lacks {listing(absent)}, which {path.name} names.")
    return {key: tensor for shard in filter(None, paths.values()) for key, tensor in read_tensors(shard).items()}


def require_weights(folder: Folder, name: str) -> State:
    tensors = read_weights(folder)
    if tensors is None:
        raise UsageError(
            f"Found no model.safetensors or pytorch_model.bin in {name}. Check the name, or give a checkpoint's path."
        )
    return tensors


def read_tensors(path: Path) -> State:
    return read_checkpoint(path)[0]


def read_checkpoint(path: Path) -> tuple[State, dict[str, Any]]:
    """The tensors, and any `meta`. The format is told by the content, since `.bin` and `.pth` are used for either."""
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise Unusable(f"{path.name} is a Git LFS pointer. Fetch the weights with `git lfs pull`.")
    if start[8:9] != b"{" or start.startswith(b"PK\x03\x04"):
        return pickles.read(path)
    try:
        return load_file(path), {}
    except SafetensorError as error:
        raise Unusable(f"{path.name} is damaged or cut off ({error}).") from error


def write_safetensors(path: Path, state: State) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors makes a file that only its owner can read
    try:
        save_file({key: tensor.contiguous().clone() for key, tensor in state.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise Unusable(f"{path.name} is larger than {MAX_JSON_BYTES // 2**20} MB.")
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise Unusable(f"{path.name} is not valid JSON ({error}).") from error
    if not isinstance(record, dict):
        raise Unusable(f"{path.name} does not hold a JSON object.")
    return record


def json_bytes(record: dict[str, Any]) -> bytes:
    text = json.dumps(record, indent=2, ensure_ascii=False) + "\n"
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape
