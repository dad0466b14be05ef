"""The forward and backward passes as one CUDA graph: a fast GPU runs their kernels sooner than Python starts them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

MAX_SHAPES = 2  # an epoch's steps differ in size by one image at most
MAX_MEMORY = 0.25  # of the GPU's. A graph holds its memory during validation too, and a larger step gains little


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    loss: Tensor
    gradients: list[Tensor | None]


class GraphedBackward:
    """Stands in for `backward`, which takes a batch, fills the parameters' empty gradients and returns the loss.

    A shape runs as usual the first time, which compiles its kernels, and is recorded the second time.
    """

    def __init__(self, backward: Callable[[Sequence[Tensor]], Tensor], parameters: Sequence[Tensor]) -> None:
        self._backward, self._parameters = backward, parameters
        self._recordings: dict[torch.Size, _Recording] = {}
        self._seen: set[torch.Size] = set()
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, batch: Sequence[Tensor]) -> Tensor:
        shape = batch[0].shape
        if shape not in self._recordings:
            if shape not in self._seen or len(self._recordings) == MAX_SHAPES:
                loss = self._backward(batch)
                if torch.cuda.max_memory_allocated() < MAX_MEMORY * torch.cuda.get_device_properties().total_memory:
                    self._seen.add(shape)
                return loss
            self._recordings[shape] = self._record(batch)
        graph, inputs, loss, gradients = self._recordings[shape]
        for target, source in zip(inputs, batch, strict=True):
            target.copy_(source)
        graph.replay()
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        return loss

    def _record(self, batch: Sequence[Tensor]) -> _Recording:
        graph, inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in batch]
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):  # the loader's thread goes on
            loss = self._backward(inputs)
        return _Recording(graph, inputs, loss, [parameter.grad for parameter in self._parameters])
