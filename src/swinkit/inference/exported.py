"""An exported .onnx file as a model. Its metadata is a saved model's config.json, with one entry for each key."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from swinkit._errors import SwinkitError, UsageError
from swinkit._files import expand_home
from swinkit.data.preprocess import override_preprocessing
from swinkit.inference import runtimes
from swinkit.inference.options import RunOptions
from swinkit.models import Config, DenseConfig, Network
from swinkit.weights import saved
from swinkit.weights.checkpoint import Checkpoint, Unusable


def is_onnx(model: object) -> bool:
    return isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".onnx" and not Path(model).is_dir()


def metadata_of(checkpoint: Checkpoint) -> dict[str, str]:
    return {key: json.dumps(value) for key, value in saved.record_of(checkpoint).items()}


class Exported(Network):
    """Called like the model that it came from, with tensors on the CPU. A detector gives its masks unpasted."""

    def __init__(self, path: Path, open_session: Callable[[Path], runtimes.Session] = runtimes.onnxruntime) -> None:
        described, (batch, _, height, width), self._outputs = _read(path)
        super().__init__(described.config)
        self.task, self.image_record = described.task, described.image_record
        self.labels, self.label_ids, self.multi_label = described.labels, described.label_ids, described.multi_label
        self.preprocessing, self.source = described.preprocessing, path
        self.fixed_batch, self.fixed_size = batch or None, (height, width) if height and width else None
        with _wrap_errors(f"Cannot load {path}"):
            self._session = open_session(path)
        self.eval()

    def forward(self, x: Tensor, min_score: float | None = None, paste: Literal[False] = False) -> Any:
        if min_score is not None:
            from swinkit.models.heads.detection.detector import MIN_SCORE

            if min_score < MIN_SCORE:
                raise UsageError(f"An exported detector keeps only scores from {MIN_SCORE}, so min_score is too low.")
        height, width = x.shape[2:]
        if self.fixed_size:  # a tile at an image's edge, or an image that a detector has fitted inside it
            x = F.pad(x, (0, max(self.fixed_size[1] - width, 0), 0, max(self.fixed_size[0] - height, 0)))
        parts = [self._run(part) for part in x.split(self.fixed_batch or len(x))]
        if _row_outputs(self.config):
            return [found for part in parts for found in part]
        output = torch.cat(parts)
        return output[..., :height, :width] if output.ndim == 4 else output

    def embed(self, x: Tensor) -> Tensor:
        if self.config.num_classes:
            raise UsageError(f"{self.source} gives only logits. For vectors, export the model with --num-classes 0.")
        return self(x)

    def _run(self, x: Tensor) -> Any:
        count = len(x)
        if self.fixed_batch:
            x = torch.cat((x, x[-1:].expand(self.fixed_batch - count, -1, -1, -1)))
        with _wrap_errors(f"Cannot run {self.source} on {tuple(x.shape)}"):
            arrays = self._session(x.contiguous().numpy())
        if not _row_outputs(self.config):
            return torch.from_numpy(arrays[0])[:count]
        found = dict(zip(self._outputs, map(torch.from_numpy, arrays), strict=True))
        images = found.pop("images")
        return [{name: rows[images == image] for name, rows in found.items()} for image in range(count)]


def open_file(
    model: Any, options: RunOptions, size: int | Sequence[int] | None, overrides: Mapping[str, Any]
) -> Exported:
    """Refuses the options that only a model in PyTorch can follow."""
    if overrides:
        raise UsageError(f"{', '.join(overrides)}: an exported model cannot be changed. Give that to export instead.")
    if options.precision not in (None, "fp32"):
        raise UsageError("An exported model keeps the precision that it was written in. Export with --fp16 or --int8.")
    device = None if options.device is None else str(options.device)
    opened = Exported(Path(expand_home(model)), runtimes.session_factory(options.runtime, device))
    if opened.fixed_size and override_preprocessing(opened.preprocessing, size=size).size != opened.fixed_size:
        raise UsageError("{} takes only {}x{}. For any size, export without --size.".format(model, *opened.fixed_size))
    return opened


def _row_outputs(config: Config) -> tuple[str, ...]:
    return config.row_outputs if isinstance(config, DenseConfig) else ()


def _read(path: Path) -> tuple[Checkpoint, list[int], list[str]]:
    """What the file says of its model; its input's shape, with 0 for a dynamic axis; and the names of its outputs."""

    def refuse(reason: str) -> NoReturn:
        raise SwinkitError(f"Cannot load {path}: {reason}") from None

    onnx = runtimes.import_optional("onnx")
    if not path.is_file():
        refuse("there is no such file.")
    with _wrap_errors(f"Cannot load {path}: it is damaged, or not an ONNX file"):
        file = onnx.load(path, format="protobuf", load_external_data=False)
    if not file.graph.node:
        refuse("it is empty, or not an ONNX file.")
    entries = {entry.key: entry.value for entry in file.metadata_props}
    if not {"format_version", "task"} <= entries.keys():
        refuse("it lacks the labels and preprocessing that `swinkit export` writes. Export the model with that.")
    record = {}
    for key, text in entries.items():
        with suppress(ValueError, RecursionError):  # other tools add entries of their own
            record[key] = json.loads(text)
    try:
        described = saved.parse(record)
    except Unusable as error:
        refuse(str(error).replace("config.json", "its metadata"))
    shapes = [[dim.dim_value for dim in each.type.tensor_type.shape.dim] for each in file.graph.input]
    outputs = [each.name for each in file.graph.output]
    if (
        [len(shape) for shape in shapes] != [4]
        or not outputs
        or not set(_row_outputs(described.config)) <= set(outputs)
    ):
        refuse("its inputs or outputs were changed after it was exported.")
    return described, shapes[0], outputs


@contextmanager
def _wrap_errors(what: str) -> Iterator[None]:
    """The runtimes' exceptions share no base class."""
    try:
        yield
    except SwinkitError:
        raise
    except Exception as error:
        raise SwinkitError(f"{what}: {' '.join(str(error).split()):.400}") from error
