"""These tests run on a GPU or, given TRITON_INTERPRET=1, in Triton's interpreter (tests/ops/test_gpu_offline.py)."""

import os

import pytest
import torch

from swinkit.ops import gpu


def pytest_configure(config):
    config.addinivalue_line("markers", "slow_to_interpret: runs only on a GPU")


@pytest.fixture
def cuda(monkeypatch):
    if os.environ.get("TRITON_INTERPRET") == "1" or not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs compute capability 8.0")
    pytest.importorskip("triton")
    monkeypatch.setattr(gpu, "REQUESTED", "triton")
    return torch.device("cuda")


@pytest.fixture
def device(request):
    if os.environ.get("TRITON_INTERPRET") != "1":
        return request.getfixturevalue("cuda")
    if request.node.get_closest_marker("slow_to_interpret"):
        pytest.skip("too slow in the interpreter")
    return torch.device("cpu")


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"])
def dtype(request, device):
    if device.type == "cpu" and request.param == torch.bfloat16:
        pytest.skip("the interpreter has no bfloat16 arithmetic")
    return request.param


@pytest.fixture
def close():
    """Asserts that each tensor is within a type's rounding of its counterpart, relative to that one's norm."""
    limits = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}

    def check(actual, expected, dtype, slack=1):
        assert actual.keys() == expected.keys()
        for name, wanted in expected.items():
            assert actual[name].shape == wanted.shape, name
            error = (actual[name].double() - wanted).norm() / wanted.norm().clamp(min=1e-3)
            assert error <= slack * limits[dtype], f"{name} is off by {error:.1e}"

    return check


@pytest.fixture(autouse=True)
def poison():
    """Fills `torch.empty` with NaN, so that a value which no kernel wrote shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
