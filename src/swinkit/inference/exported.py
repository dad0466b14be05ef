"""An exported .onnx file as a model. Its metadata is a saved model's config.json, with one entry for each key."""

import json
import math
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from swinkit._errors import SwinkitError, UsageError
from swinkit._files import expand_home
from swinkit._log import log
from swinkit.data.preprocess import override_preprocessing
from swinkit.inference import runtimes
from swinkit.inference.options import RunOptions
from swinkit.models import Config, DenseConfig, Network
from swinkit.models.network import meta_model
from swinkit.weights import saved
from swinkit.weights.checkpoint import Checkpoint, Unusable

_SETTINGS = ("min_score", "max_detections")  # a detector's file holds a default for each, which a call may replace


def is_onnx(model: object) -> bool:
    """An exported model, or a path for one."""
    if isinstance(model, Exported):
        return True
    return isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".onnx" and not Path(model).is_dir()


def metadata_of(checkpoint: Checkpoint) -> dict[str, str]:
    return {key: json.dumps(value) for key, value in saved.record_of(checkpoint).items()}


class Exported(Network):
    """Called like the model that it came from, with tensors on the CPU. A detector gives its masks unpasted."""

    is_exported = True

    def __init__(self, path: Path, runtime: str | None = None, device: str | None = None) -> None:
        open_session = runtimes.session_factory(runtime, device)
        file, self.checksum = _read(path)
        described, (batch, _, height, width), self._outputs = _describe(file, path)
        super().__init__(described.config)
        self.task, self.image_record = described.task, described.image_record
        self.labels, self.label_ids, self.multi_label = described.labels, described.label_ids, described.multi_label
        self.preprocessing, self.palette, self.source = described.preprocessing, described.palette, path
        self.fixed_batch, self.fixed_size = batch or None, (height, width) if height and width else None
        self._warned_of_limit = False
        self.runtime, self.device_name = (runtime or "onnxruntime").lower(), device
        with _wrap_errors(f"Cannot load {path}"):
            self._defaults = _make_inputs(file.graph, _SETTINGS)
            self.coarse_stride = _add_coarse_output(file.graph, self.config, self.fixed_size)
            self._session = open_session(file.SerializeToString() if self._defaults or self.coarse_stride else path)
        self.eval()

    def forward(
        self,
        x: Tensor,
        min_score: float | None = None,
        max_detections: int | None = None,
        paste: Literal[False] = False,
        coarse: bool = False,
    ) -> Any:
        given = {"min_score": min_score, "max_detections": max_detections}
        settings = {
            name: np.array(default if given[name] is None else given[name], default.dtype)
            for name, default in self._defaults.items()
        }
        height, width = x.shape[2:]
        if self.fixed_size:  # a tile at an image's edge, or an image that a detector has fitted inside it
            x = F.pad(x, (0, max(self.fixed_size[1] - width, 0), 0, max(self.fixed_size[0] - height, 0)))
        parts = [self._run(part, settings, coarse) for part in x.split(self.fixed_batch or len(x))]
        if _row_outputs(self.config):
            return [self._best(found, min_score, max_detections) for part in parts for found in part]
        output, stride = torch.cat(parts), (coarse and self.coarse_stride) or 1
        return output[..., : math.ceil(height / stride), : math.ceil(width / stride)] if output.ndim == 4 else output

    def embed(self, x: Tensor) -> Tensor:
        if self.config.num_classes:
            raise UsageError(
                f"{self.source} gives only its predictions. For vectors, export the model with --num-classes 0."
            )
        return self(x)

    def _best(self, found: dict[str, Tensor], min_score: float | None, most: int | None) -> dict[str, Tensor]:
        """Apply the settings that the graph does not take: a file from version 0.1 has no `max_detections` input."""
        kept = ~(found["scores"] < (min_score or 0))  # a NaN stays, since it marks an overflow
        limit = self.config.max_detections
        if "max_detections" not in self._defaults and kept.sum() == limit < (most or 0) and not self._warned_of_limit:
            self._warned_of_limit = True
            log.warning(f"{self.source} finds at most {limit} objects in an image. Export it again to lift the limit.")
        return {name: rows[kept][:most] for name, rows in found.items()}

    def _run(self, x: Tensor, settings: Mapping[str, np.ndarray], coarse: bool) -> Any:
        count = len(x)
        if self.fixed_batch:
            x = torch.cat((x, x[-1:].expand(self.fixed_batch - count, -1, -1, -1)))
        with _wrap_errors(f"Cannot run {self.source} on {tuple(x.shape)}"):
            arrays = self._session(x.contiguous().numpy(), *settings.values())
        if not _row_outputs(self.config):
            return torch.from_numpy(arrays[-1 if coarse else 0])[:count]
        found = dict(zip(self._outputs, map(torch.from_numpy, arrays), strict=True))
        images = found.pop("images")
        return [{name: rows[images == image] for name, rows in found.items()} for image in range(count)]


def open_model(
    model: Any, options: RunOptions, size: int | Sequence[int] | None, overrides: Mapping[str, Any]
) -> Exported:
    """From a path, or from a model that is loaded already. Refuses the options that it cannot follow."""
    if overrides:
        raise UsageError(f"{', '.join(overrides)}: an exported model cannot be changed. Give that to export instead.")
    if options.precision not in (None, "fp32"):
        raise UsageError("An exported model keeps the precision that it was written in. Export with --fp16 or --int8.")
    device = None if options.device is None else str(options.device)
    opened = model if isinstance(model, Exported) else Exported(Path(expand_home(model)), options.runtime, device)
    devices = (None, "auto", opened.device_name or runtimes.default_device(opened.runtime))
    if (options.runtime or opened.runtime).lower() != opened.runtime or device not in devices:
        raise UsageError(f"{opened.source} is loaded already. Give its runtime and device to swinkit.load.")
    if opened.fixed_size and override_preprocessing(opened.preprocessing, size=size).size != opened.fixed_size:
        height, width = opened.fixed_size
        raise UsageError(f"{opened.source} takes only {height}x{width}. For any size, export without --size.")
    return opened


def _row_outputs(config: Config) -> tuple[str, ...]:
    return config.row_outputs if isinstance(config, DenseConfig) else ()


def _make_inputs(graph: Any, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Make these constants required inputs, and give the values that they had. OpenVINO has no optional inputs."""
    onnx, values = runtimes.import_optional("onnx"), {}
    del graph.input[1:]
    for constant in [each for each in graph.initializer if each.name in names]:
        values[constant.name] = onnx.numpy_helper.to_array(constant)
        graph.input.append(onnx.helper.make_tensor_value_info(constant.name, constant.data_type, constant.dims))
        graph.initializer.remove(constant)
    return values


def _add_coarse_output(graph: Any, config: Config, fixed_size: tuple[int, int] | None) -> int | None:
    """Make a segmenter's logits before their upsampling the last output, and give their stride.

    Tiles are placed and blended on that grid, so the file needs it to give the same mask as its model.
    """
    last = next((node for node in graph.node if graph.output[0].name in node.output), None)
    if not isinstance(config, DenseConfig) or last is None or last.op_type != "Resize":
        return None
    stride = meta_model(config).pyramid.strides[0]
    if stride % 1 or any(side % stride for side in fixed_size or ()):
        return None
    onnx = runtimes.import_optional("onnx")
    graph.output.append(onnx.helper.make_tensor_value_info(last.input[0], onnx.TensorProto.FLOAT, [None] * 4))
    return int(stride)


def _read(path: Path) -> tuple[Any, int]:
    """The file's contents, and their checksum."""
    onnx = runtimes.import_optional("onnx")
    if not path.is_file():
        raise SwinkitError(f"Cannot load {path}: there is no such file.")
    with _wrap_errors(f"Cannot load {path}"):
        data = path.read_bytes()
    with _wrap_errors(f"Cannot load {path}: it is damaged, or not an ONNX file"):
        return onnx.load_model_from_string(data), zlib.crc32(data)


def _describe(file: Any, path: Path) -> tuple[Checkpoint, list[int], list[str]]:
    """What the file says of its model; its input's shape, with 0 for a dynamic axis; and the names of its outputs."""

    def refuse(reason: str) -> NoReturn:
        raise SwinkitError(f"Cannot load {path}: {reason}") from None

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
    constants = {each.name for each in file.graph.initializer}
    required = [each for each in file.graph.input if each.name not in constants]
    shapes = [[dim.dim_value for dim in each.type.tensor_type.shape.dim] for each in required]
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
