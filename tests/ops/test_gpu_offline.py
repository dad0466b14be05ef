"""The Triton kernels without a GPU: run in Triton's interpreter, and compiled for two architectures."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from swinkit.ops import Linear, Norm, Window

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.slow

SHARED_MEMORY = 99 * 1024  # the least that a GPU of compute capability 8.0 or later gives a program


def test_the_gpu_tests_pass_in_the_interpreter():
    """In a new process, because Triton reads TRITON_INTERPRET when it is imported."""
    pytest.importorskip("triton", "3.7", reason="older interpreters fail with NumPy 2.4")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(Path(__file__).parents[1] / "gpu")]
    environment = {**os.environ, "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout + run.stderr


@pytest.fixture(params=[80, 90], ids=["sm_80", "sm_90"])
def compiled(request, monkeypatch):
    """Each launch compiles its kernel for this architecture, runs nothing, and is listed here."""
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{request.param}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    kernels, run = [], triton.JITFunction.run
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(
        triton.JITFunction, "run", lambda *args, warmup, **kwargs: kernels.append(run(*args, warmup=True, **kwargs))
    )
    return kernels


def assert_fit(kernels, count):
    assert len(kernels) == count
    assert all(kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_MEMORY for kernel in kernels)


@pytest.mark.parametrize(
    ("dtype", "size", "dim", "cosine", "launches"),
    [(torch.bfloat16, 7, 32, False, 2), (torch.float16, 24, 32, True, 4), (torch.float32, 4, 32, True, 2)],
    ids=str,
)
def test_attention_compiles(dtype, size, dim, cosine, launches, compiled):
    from swinkit.ops.gpu.attention import window_attention

    qkv = torch.randn(1, size + 1, size, 3 * dim, dtype=dtype, requires_grad=True)
    table, scale = torch.randn((2 * size - 1) ** 2, 1, requires_grad=True), torch.ones(1) if cosine else None
    window_attention(qkv, torch.randn(3 * dim), table, scale, 1, Window.square(size, size // 2)).sum().backward()
    assert_fit(compiled, launches)
    assert all("mma" in kernel.asm["ptx"] for kernel in compiled)


@pytest.mark.parametrize(("width", "post"), [(96, False), (768, True)])
def test_the_steps_compile(width, post, compiled):
    from swinkit.ops.gpu.mlp import mlp
    from swinkit.ops.gpu.residual import residual

    x, vector, weight = torch.randn(2, 3, width, requires_grad=True), torch.randn(width), torch.randn(width, width)
    with torch.autocast("cpu", torch.bfloat16):
        norm = Norm(vector, vector, 1e-5)
        total, feed = residual(x, x.bfloat16(), vector, torch.ones(2), norm, post=post, feeds=True)
        out = total + mlp(feed, Linear(weight, vector), Linear(weight, vector))
    out.sum().backward()
    assert_fit(compiled, 6 if post else 5)
