"""ONNX Runtime and OpenVINO, each as a function from the inputs to the outputs. Several threads may call it."""

import os
import threading
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from swinkit._errors import SwinkitError, UsageError, suggest

Session = Callable[..., list[np.ndarray]]
Graph = Path | bytes  # an ONNX file, or its contents

_CPU, _CUDA, _TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"


def import_optional(name: str) -> Any:
    """Import an optional library. Both runtimes send telemetry unless it is turned off before they are imported."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    before = os.environ.get("CI")
    try:
        if name == "openvino":
            os.environ["CI"] = "true"  # its only opt-out that writes no file
        return import_module(name)
    except ImportError as error:
        extra = "openvino" if name == "openvino" else "export"
        raise SwinkitError(f"This needs {name} ({error}). Install it with: pip install 'swinkit[{extra}]'") from error
    finally:
        os.environ.pop("CI", None)
        os.environ.update({} if before is None else {"CI": before})


def default_device(runtime: str) -> str:
    has_cuda = runtime == "onnxruntime" and _CUDA in import_optional(runtime).get_available_providers()
    return "cuda" if has_cuda and torch.cuda.is_available() else "cpu"


def onnxruntime(graph: Graph, device: str | None = None) -> Session:
    """`device` is a provider, such as cpu, cuda:1 or CoreMLExecutionProvider."""
    ort = import_optional("onnxruntime")
    providers = _providers(device or default_device("onnxruntime"), ort.get_available_providers())
    options = ort.SessionOptions()
    options.log_severity_level = 4  # its errors arrive as exceptions too
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between calls, the cores read images
    session = ort.InferenceSession(graph, options, providers, enable_fallback=False)
    if providers[0][0] not in session.get_providers():
        raise SwinkitError(f"ONNX Runtime could not start {providers[0][0]}. Check its drivers, or give --device cpu.")
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def _providers(device: str, available: list[str]) -> list[tuple[str, dict[str, str]]]:
    name, colon, index = device.lower().partition(":")
    known = {provider.lower().removesuffix("executionprovider"): provider for provider in available}
    provider = known.get(name.removesuffix("executionprovider"))
    if provider is None or (colon and not index.isdecimal()):
        raise UsageError(
            f"This ONNX Runtime has no provider {device!r}. Choose from: {', '.join(sorted(known))}. "
            "cuda and tensorrt come with the onnxruntime-gpu package, and OpenVINO is --runtime openvino."
        )
    chain = [provider, _CUDA] if provider == _TENSORRT and _CUDA in available else [provider]
    if not index and provider in (_CUDA, _TENSORRT) and torch.cuda.is_available():
        index = str(torch.cuda.current_device())  # under torchrun, each process has its own
    settings = {"device_id": index} if index and provider != _CPU else {}
    return [(each, settings | {"use_tf32": "0"} if each == _CUDA else settings) for each in chain]


def openvino(graph: Graph, device: str | None = None) -> Session:
    core = import_optional("openvino").Core()
    device = (device or "cpu").upper().replace(":", ".")
    available = core.available_devices
    if device not in (*available, *(name.partition(".")[0] for name in available)):
        raise UsageError(f"OpenVINO has no device {device!r} here. Choose from: {', '.join(available)}.")
    settings: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
    if not device.startswith("NPU"):  # an NPU has no fp32; other devices would default to bf16 or fp16
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    if device == "CPU":
        settings |= {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_CPU_PINNING": False}
    compiled = core.compile_model(core.read_model(graph), device, settings)
    lock = threading.Lock()  # calling a compiled model uses its one request, which already takes all the cores

    def run(*inputs: np.ndarray) -> list[np.ndarray]:
        with lock:
            return list(compiled(list(inputs)).to_tuple())

    return run


def session_factory(runtime: str | None, device: str | None) -> Callable[[Graph], Session]:
    runtimes: dict[str, Callable[..., Session]] = {"onnxruntime": onnxruntime, "openvino": openvino}
    name = str(runtime or "onnxruntime").lower()
    if name not in runtimes:
        raise UsageError(
            f"runtime is onnxruntime or openvino, not {runtime!r}.{suggest(name, runtimes)} --device names a provider."
        )
    return partial(runtimes[name], device=None if device == "auto" else device)
