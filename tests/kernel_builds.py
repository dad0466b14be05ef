"""Every build of the CPU kernel, on any x86 machine: as installed, under sanitisers, emulated, or in qemu."""

import ctypes
import fcntl
import os
import platform
import shutil
import struct
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from swinkit.ops.cpu import structs
from swinkit.ops.cpu.builds import runnable
from swinkit.ops.cpu.kernel import Kernel

ROOT = Path(__file__).parents[1]
ARM_COMPILER = "aarch64-linux-gnu-g++"
EMULATED_MACROS = {
    "avx_vnni": ["__AVX2__", "__AVXVNNI__"],
    "avx512": ["__AVX2__", "__AVX512F__"],
    "avx512_bf16": ["__AVX2__", "__AVX512F__", "__AVX512VNNI__", "__AVX512BF16__"],  # its int8 is avx512_vnni's
    "amx": ["__AVX2__", "__AVX512F__", "__AVX512VNNI__", "__AVX512BF16__", "__AMX_BF16__"],
}

INSTALLED = list(runnable())
SANITISED = [pytest.param("sanitised", marks=pytest.mark.slow)]
ARM = [pytest.param("arm", marks=pytest.mark.slow)]
EMULATED = [pytest.param(f"emulated {name}", marks=pytest.mark.slow) for name in EMULATED_MACROS]  # packed.cpp only


class RemoteKernel(Kernel):
    """Sends each job, with all the memory that it points at, to tests/ops/kernel_server.cpp."""

    def __init__(self, name, server):
        self.name, self.server = name, server

    def empty(self, *shape, dtype=torch.float32):
        return torch.full(shape, torch.nan, dtype=dtype)

    def run(self, job, count=None):
        threads = structs.Threads(parallel_for=1 << 63, count=count or torch.get_num_threads())
        assert self.ask(structs.ENTRY_POINTS[type(job)], threads, job) & 0xFFFFFFFF == 0

    def ask(self, name, *arguments):
        regions = {}
        for argument in arguments:
            _find_regions(argument, regions)
        name = f"swinkit_{name}".encode()
        request = [struct.pack("q", len(name)), name, struct.pack("q", len(regions))]
        for address, (holds_structs, size) in regions.items():
            request += [struct.pack("3q", address, holds_structs, size), ctypes.string_at(address, size)]
        words = [a if isinstance(a, int) else ctypes.addressof(a) for a in arguments]
        self.server.stdin.write(b"".join([*request, struct.pack("4q", *words, *[0] * (4 - len(words)))]))
        self.server.stdin.flush()
        result = self.server.stdout.read(8)
        assert result, "the kernel crashed; its report is on standard error"
        for address, (holds_structs, size) in regions.items():
            data = self.server.stdout.read(size)
            if not holds_structs:
                ctypes.memmove(address, data, size)
        return struct.unpack("q", result)[0]


def _find_regions(value, regions):
    if isinstance(value, torch.Tensor) and value.numel():
        regions[value.data_ptr()] = (False, value.nbytes)
    elif isinstance(value, ctypes.Structure | ctypes.Array):
        regions[ctypes.addressof(value)] = (True, ctypes.sizeof(value))
        for inner in value.values.values():
            _find_regions(inner, regions)


def need(*programs):
    if platform.machine() != "x86_64" or platform.system() != "Linux":
        pytest.skip("needs x86-64 Linux")
    if missing := [program for program in programs if not shutil.which(program)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}")


def _cmake(folder, target, *definitions):
    build = ["cmake", "--build", folder, "--target", target, "--parallel", "2"]
    return [["cmake", "-S", ROOT, "-B", folder, *definitions], build]


def _recipe(build, folder):
    """The build's name, the commands that make it, the server's compiler, and what the server runs under."""
    if build == "sanitised":
        need("cmake", "g++")
        name = next(name for name in ("avx512", "avx2", "portable") if name in INSTALLED or name == "portable")
        commands = _cmake(folder, name, "-DCMAKE_CXX_COMPILER=g++", "-DSWINKIT_SANITIZE=ON")
        return name, commands, ["g++", "-fsanitize=address,undefined"], []
    if build == "arm":
        need("cmake", ARM_COMPILER, "qemu-aarch64")
        commands = _cmake(folder, "neon_dot", f"-DCMAKE_CXX_COMPILER={ARM_COMPILER}", "-DCMAKE_CXX_FLAGS=-Werror")
        return (
            "neon_dot",
            commands,
            [ARM_COMPILER],
            ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"],
        )
    need("g++")
    name = build.removeprefix("emulated ")
    flags = [
        "-std=c++20",
        "-O1",
        "-DUNROLL=",
        "-w",
        "-shared",
        "-fPIC",
        "-march=native",
        "-mno-avx512f",
        "-I",
        ROOT / "tests/ops/emulation",
    ]
    macros = [f"-D{macro}" for macro in EMULATED_MACROS[name]]
    return name, [["g++", *flags, *macros, ROOT / "csrc/packed.cpp", "-o", folder / f"kernel_{name}.so"]], ["g++"], []


@contextmanager
def open_build(build, tmp_path_factory):
    if build in INSTALLED:
        yield Kernel(build, runnable()[build])
        return
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / build.replace(" ", "-")
    folder.mkdir(exist_ok=True)
    name, commands, compiler, emulator = _recipe(build, folder)
    server = folder / "server"
    with (folder / "lock").open("w") as lock:  # the workers share one build
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not server.exists():
            for command in (*commands, [*compiler, "-std=c++20", ROOT / "tests/ops/kernel_server.cpp", "-o", server]):
                subprocess.run(command, check=True)
    command = [*emulator, server, folder / f"kernel_{name}.so"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield RemoteKernel(name, process)
