"""Finds the compiled kernel that suits this processor, and calls it."""

import ctypes
import struct
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_CPU = torch.device("cpu")
_KINDS = {int: "q", bool: "q", float: "d", type(None): "Q"}


class Library:
    """One build of csrc/kernel.cpp. It holds no state but scratch memory, and calls release the GIL."""

    def __init__(self, name: str, path: str) -> None:
        self.name = name
        self._library = ctypes.CDLL(path)
        # Symbols are looked up through a library's dependencies too, and libtorch_cpu is one of torch._C's.
        parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
        self._parallel_for = ctypes.cast(parallel_for, ctypes.c_void_p).value

    def run(self, name: str, *fields: Any) -> None:
        """Run the job whose struct has these fields (tensors, None, ints and floats), on torch's threads."""
        kinds = "".join([_KINDS.get(type(field), "Q") for field in fields])
        values = [(field or 0) if type(field) in _KINDS else field.data_ptr() for field in fields]
        threads = struct.pack("Pq", self._parallel_for, torch.get_num_threads())
        if getattr(self._library, f"swinkit_{name}")(threads, struct.pack(kinds, *values)):
            raise MemoryError(f"The CPU kernel could not get scratch memory for {name}.")

    def plan(self, name: str, *sizes: int) -> int:
        """Ask how the kernel would share work of these sizes among torch's threads."""
        return getattr(self._library, f"swinkit_{name}")(*map(ctypes.c_int64, (*sizes, torch.get_num_threads())))

    def empty(self, *shape: int) -> Tensor:
        tensor = torch.empty(shape, dtype=torch.float32, device=_CPU)
        if tensor.nbytes >= 2 * _HUGE_PAGE:
            self._library.swinkit_use_huge_pages(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_int64(tensor.nbytes))
        return tensor


def runnable() -> dict[str, str]:
    """The file of each build that is installed and that this processor can run, fastest first."""
    suited = {"AVX512": ("avx512", "avx2"), "AVX2": ("avx2",)}.get(torch.backends.cpu.get_cpu_capability(), ())
    paths = {name: files(__package__) / f"kernel_{name}.so" for name in (*suited, "portable")}
    return {name: str(path) for name, path in paths.items() if path.is_file()}
