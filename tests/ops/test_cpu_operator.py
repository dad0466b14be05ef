"""Window attention as a torch operator, and the choice of kernel."""

import os
import re
import subprocess
import sys

import pytest
import torch
from helpers import tiny_swin

from swinkit import ops
from swinkit.ops import Window, reference
from swinkit.ops.cpu.builds import runnable

needs_kernel = pytest.mark.skipif(not runnable(), reason="the CPU kernel is not built")


def operands():
    shapes = (2, 6, 9, 24), (24,), (49, 2), (2,)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@pytest.mark.skipif(not os.environ.get("CI"), reason="only CI insists on a compiler")
def test_the_kernel_was_built():
    assert ops.kernel_name(torch.device("cpu")) != "reference"


@needs_kernel
def test_the_operator_is_well_formed():
    results = torch.library.opcheck(torch.ops.swinkit.window_attention, (*operands(), 2, *Window.square(4, 2, False)))
    assert set(results.values()) == {"SUCCESS"}


@needs_kernel
def test_a_model_calls_the_operator_by_default():
    model = tiny_swin()
    with torch.no_grad(), torch.profiler.profile() as profile:
        model(torch.randn(1, 3, 32, 32))
    names = [event.name for event in profile.events()]
    assert names.count("swinkit::window_attention") == 4
    assert "aten::roll" not in names


@needs_kernel
def test_first_and_second_derivatives():
    inputs, results = operands(), []
    for attention in (ops.window_attention, reference.window_attention):
        first = torch.autograd.grad(attention(*inputs, 2, Window.square(4, 2)).square().sum(), inputs)
        (slope,) = torch.autograd.grad(
            attention(*inputs, 2, Window.square(4, 2)).square().sum(), inputs[0], create_graph=True
        )
        results.append((first, torch.autograd.grad(slope.square().sum(), inputs)))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@needs_kernel
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_kernel_links_neither_torch_nor_openmp():
    for path in runnable().values():
        linked = subprocess.run(["ldd", path], capture_output=True, text=True, check=True).stdout
        assert not re.search(r"^\s*lib(torch|c10|i?g?omp)", linked, re.MULTILINE)


@needs_kernel
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_threads_follow_torch_and_the_variable_picks_the_kernel():
    program = """
import os, torch
from swinkit import ops
qkv, count = torch.empty(4, 28, 28, 24), lambda: len(os.listdir("/proc/self/task"))
for threads in (1, 5):
    torch.set_num_threads(threads)
    before = count()
    ops.window_attention(qkv, None, None, None, 2, ops.Window.square(7))
    print(count() - before)
print(ops.kernel_name(qkv.device))
"""
    environment = {**os.environ, "SWINKIT_KERNEL": "portable"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["0", "4", "portable"]
