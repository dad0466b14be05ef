"""The builds of the kernel, and which of them this processor can run."""

import ctypes
from enum import IntFlag
from functools import cache
from importlib.resources import files
from typing import NamedTuple


class Feature(IntFlag):
    """As in csrc/cpu_features.h."""

    AVX2 = 1
    AVX_VNNI = 2
    AVX512 = 4
    AVX512_VNNI = 8
    AVX512_BF16 = 16
    AMX_BF16 = 32
    NEON_DOT = 64


class Build(NamedTuple):
    needs: Feature
    # The precisions in which this build's matrix product is the fastest at hand, and the instructions of each.
    # With 128-bit vectors, torch's fp32 product is the faster one.
    instructions: dict[str, str]


_AVX2, _AVX512, _VNNI = {"fp32": "AVX2 FMA"}, {"fp32": "AVX-512 FMA"}, {"int8": "AVX-512 VNNI"}
_BF16 = Feature.AVX512_VNNI | Feature.AVX512_BF16
BUILDS = {  # the first that can run is used
    "avx512_bf16": Build(_BF16, _AVX512 | _VNNI | {"bf16": "AVX-512 BF16"}),
    # Until it has been timed on a processor, it stands second, and so runs only if SWINKIT_KERNEL names it.
    "amx": Build(_BF16 | Feature.AMX_BF16, _AVX512 | {"int8": "AMX", "bf16": "AMX"}),
    "avx512_vnni": Build(Feature.AVX512_VNNI, _AVX512 | _VNNI),
    "avx512": Build(Feature.AVX512, _AVX512 | {"int8": "AVX-512 byte multiply-add"}),
    "avx_vnni": Build(Feature.AVX_VNNI, _AVX2 | {"int8": "AVX-VNNI"}),
    "avx2": Build(Feature.AVX2, _AVX2 | {"int8": "AVX2 byte multiply-add"}),
    "neon_dot": Build(Feature.NEON_DOT, {"int8": "NEON dot product"}),
    "portable": Build(Feature(0), {}),
}


def installed() -> dict[str, str]:
    """The file of each build that was compiled."""
    paths = {name: files(__package__) / f"kernel_{name}.so" for name in BUILDS}
    return {name: str(path) for name, path in paths.items() if path.is_file()}


@cache
def cpu_features() -> Feature:
    """The portable build, which runs anywhere, asks the processor."""
    path = installed().get("portable")
    return Feature(ctypes.CDLL(path).swinkit_cpu_features() if path else 0)


def runnable() -> dict[str, str]:
    """The file of each build that is installed and that this processor can run, the default first."""
    return {name: path for name, path in installed().items() if BUILDS[name].needs in cpu_features()}


def lacks_bf16(build: str) -> bool:
    """Whether this processor has bf16 instructions that the build cannot use. Torch's products are then faster."""
    return cpu_features() & (Feature.AVX512_BF16 | Feature.AMX_BF16) not in BUILDS[build].needs
