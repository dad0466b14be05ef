"""timm's Swin-T in OpenVINO and ONNX Runtime, exported for one input shape, at each setting that may be the fastest."""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import peers
import torch
from torch import Tensor

# No usage reports. Each library reads its variable as it is imported.
os.environ.update(NNCF_CI="1", OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1")

import nncf
import onnx
import onnxruntime
import openvino
from onnxruntime import quantization

Contenders = dict[str, Callable[[], object]]


class Runtimes:
    """Weights and calibration images are random, which changes the results but not the work."""

    def __init__(self, x: Tensor, folder: Path) -> None:
        self.x, self.folder, self.file = x.numpy(), folder, folder / "fp32.onnx"
        self.calibration = [self.x, torch.randn_like(x).numpy()]
        plain, fused = (peers.timm_model("swin_t", x.shape[-1], fused).eval() for fused in (False, True))
        exported = torch.onnx.export(plain, (x,), input_names=["x"], verbose=False).model_proto
        del exported.graph.value_info[:]  # the quantiser infers the shapes again, and refuses any that differ
        onnx.save(exported, self.file)
        self.graphs = {
            "from ONNX": openvino.Core().read_model(self.file),
            "from torch": openvino.convert_model(fused, example_input=x, input=list(x.shape)),
        }

    def fp32(self) -> Contenders:
        exact = {"INFERENCE_PRECISION_HINT": "f32"}
        graphs = {f"OpenVINO fp32, {name}": self._openvino(graph, exact) for name, graph in self.graphs.items()}
        return graphs | {"ONNX Runtime fp32": self._onnxruntime(self.file)}

    def default(self) -> Contenders:
        """OpenVINO picks bf16 where the processor has it."""
        return {f"OpenVINO default, {name}": self._openvino(graph, {}) for name, graph in self.graphs.items()}

    def int8(self) -> Contenders:
        logging.disable(logging.WARNING)  # the quantisers' advice
        data, contenders = nncf.Dataset(self.calibration), {}
        for name, graph in self.graphs.items():
            graph = nncf.quantize(graph, data, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(self.calibration))
            contenders[f"OpenVINO with NNCF's INT8, {name}"] = self._openvino(graph, {})

        dynamic, static = self.folder / "dynamic.onnx", self.folder / "static.onnx"
        linears = {"op_types_to_quantize": ["MatMul", "Gemm"], "per_channel": True}
        quantization.quantize_dynamic(self.file, dynamic, **linears)
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(self.file, static, _Reader(self.calibration), activation_type=unsigned, **linears)
        return contenders | {f"ONNX Runtime INT8, {file.stem}": self._onnxruntime(file) for file in (dynamic, static)}

    def _openvino(self, graph: openvino.Model, settings: dict[str, str]) -> Callable[[], object]:
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads(), **settings}
        return partial(openvino.Core().compile_model(graph, "CPU", settings).create_infer_request().infer, self.x)

    def _onnxruntime(self, file: Path) -> Callable[[], object]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        return partial(session.run, None, {"x": self.x})


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, inputs: list[object]) -> None:
        self.feeds = ({"x": x} for x in inputs)

    def get_next(self) -> dict[str, object] | None:
        return next(self.feeds, None)
