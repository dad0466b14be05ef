"""Opens one build of the kernel, and calls it. C++ trusts the sizes it is given, so every shape is checked first."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from swinkit._errors import SwinkitError
from swinkit.ops.contract import Norm
from swinkit.ops.cpu import structs

_HUGE_PAGE = 2 << 20
_CPU = torch.device("cpu")


class Library:
    """It holds no state but scratch memory, and calls release the GIL."""

    def __init__(self, name: str, path: str) -> None:
        self.name = name
        self._library = ctypes.CDLL(path)
        for struct in structs.SIZE_CHECKED:
            size = getattr(self._library, f"swinkit_sizeof_{struct.__name__}", None)
            if size is None or ctypes.cast(size, ctypes.POINTER(ctypes.c_int64))[0] != ctypes.sizeof(struct):
                raise SwinkitError(f"{path} was built from another version of swinkit. Install swinkit again.")
        # Symbols are looked up through a library's dependencies too, and libtorch_cpu is one of torch._C's.
        parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
        self._parallel_for = ctypes.cast(parallel_for, ctypes.c_void_p).value

    def run(self, job: structs.Struct, count: int | None = None) -> None:
        """Run a job on `count` of torch's threads; by default, on all of them."""
        name = structs.ENTRY_POINTS[type(job)]
        threads = structs.Threads(parallel_for=self._parallel_for, count=count or torch.get_num_threads())
        if getattr(self._library, f"swinkit_{name}")(ctypes.byref(threads), ctypes.byref(job)):
            raise MemoryError(f"The CPU kernel could not get scratch memory for {name}.")

    def ask(self, name: str, *arguments: Any) -> int:
        """Call one of the functions that take whole numbers and structs, and give a whole number."""
        function = getattr(self._library, f"swinkit_{name}")
        function.restype = ctypes.c_int64
        return function(*(ctypes.c_int64(a) if isinstance(a, int) else ctypes.byref(a) for a in arguments))

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=_CPU)
        if tensor.nbytes >= 2 * _HUGE_PAGE:
            self._library.swinkit_use_huge_pages(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_int64(tensor.nbytes))
        return tensor


def checked(tensor: Tensor | None, *shape: int) -> Tensor | None:
    """The tensor, contiguous, once it is known to be fp32 on the CPU and of this shape."""
    if tensor is None:
        return None
    if tensor.shape != shape or tensor.dtype is not torch.float32 or not tensor.is_cpu:
        found = f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
        raise RuntimeError(f"The CPU kernel expected torch.float32 {shape}, not {found}.")
    return tensor.contiguous()


def norm_struct(norm: Norm | None, width: int) -> structs.Struct | None:
    return norm and structs.Norm(weight=checked(norm.weight, width), bias=checked(norm.bias, width), eps=norm.eps)
