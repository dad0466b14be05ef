"""A frozen backbone on a GPU as CUDA graphs: on small inputs its kernels run sooner than Python can start them."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from swinkit.models import Network, backbone_of
from swinkit.ops.selection import needs_standard_ops

MAX_PIXELS = 64 * 224**2  # in a batch; a larger one keeps the GPU busy anyway
MAX_SHAPES = 16  # later shapes run without a graph


def prepare_for_cuda(model: Network, precision: str, device: torch.device) -> None:
    backbone = backbone_of(model)
    if precision == "bf16":  # once, instead of by autocast at every call
        for layer in backbone.modules():
            if type(layer) in (nn.Linear, nn.Conv2d):
                layer.to(torch.bfloat16)
    graphs = Graphs(device)
    for name in ("features", "embed"):
        setattr(backbone, name, graphs.wrap(getattr(backbone, name)))


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    input: Tensor
    output: Any


class Graphs:
    """A shape runs as usual the first time, which compiles its kernels, and is recorded the second time.

    All recordings share their memory, so calls take turns, also from other threads and streams.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # memory is reused only within a stream
        self._recordings: dict[Any, _Recording] = {}
        self._seen: set[Any] = set()
        self._pool, self._lock, self._finished = torch.cuda.graph_pool_handle(), threading.RLock(), torch.cuda.Event()

    def wrap(self, method: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
        def call(x: Tensor) -> Any:
            if torch.compiler.is_compiling() or needs_standard_ops() or not _suits_a_graph(x):
                return method(x)
            with self._lock, torch.cuda.device_of(x):
                recording = self._recording(method, x)
                if recording is None:
                    return method(x)
                self._finished.wait()
                recording.input.copy_(x)
                recording.graph.replay()
                output = tree_map(torch.clone, recording.output)
                self._finished.record()
            return output

        return call

    def _recording(self, method: Callable[[Tensor], Any], x: Tensor) -> _Recording | None:
        key = (method, x.shape, x.dtype, x.device)
        if key not in self._recordings and len(self._recordings) < MAX_SHAPES:
            if key not in self._seen:
                self._seen.add(key)
                return None
            with torch.inference_mode(False), torch.no_grad():  # a later call may be outside inference mode
                graph, static = torch.cuda.CUDAGraph(), torch.zeros_like(x)
                method(static)  # cuBLAS and cuDNN set themselves up once in each thread, which cannot be recorded
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    self._recordings[key] = _Recording(graph, static, method(static))
        return self._recordings.get(key)


def _suits_a_graph(x: Tensor) -> bool:
    is_small = x.ndim == 4 and 0 < x.numel() <= MAX_PIXELS * x.shape[1]
    return x.is_cuda and is_small and not torch.cuda.is_current_stream_capturing()
