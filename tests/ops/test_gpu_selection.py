"""Which path a CUDA tensor takes, with the GPU's properties faked."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from swinkit._errors import UsageError
from swinkit.ops import gpu


@pytest.fixture
def machine(monkeypatch):
    def fake(requested="auto", major=9, installed=True, starts=True, hip=None):
        def target():
            if not starts:
                raise RuntimeError("Failed to find C compiler")

        driver = SimpleNamespace(active=SimpleNamespace(get_current_target=target))
        triton = SimpleNamespace(runtime=SimpleNamespace(driver=driver))
        monkeypatch.setitem(sys.modules, "triton", triton if installed else None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(major=major))
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(gpu, "REQUESTED", requested)

    gpu._obstacle.cache_clear()
    yield fake
    gpu._obstacle.cache_clear()


@pytest.mark.parametrize(("requested", "name"), [("auto", "sdpa"), ("triton", "triton"), ("sdpa", "sdpa")])
def test_the_variable_chooses(requested, name, machine):
    machine(requested)
    assert gpu.kernel_name() == name


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"major": 7}, "compute capability 8.0"),
        ({"hip": "7.0"}, "NVIDIA"),
        ({"installed": False}, "import of triton"),
        ({"starts": False}, "C compiler"),
    ],
    ids=str,
)
def test_only_asking_for_triton_needs_it_to_work(fault, cause, machine):
    machine("triton", **fault)
    with pytest.raises(UsageError, match=cause):
        gpu.kernel_name()
    machine("auto", **fault)
    assert gpu.kernel_name() == "sdpa"
    assert gpu.steps_for(torch.empty(8)) is None


def test_the_package_does_not_import_triton():
    code = "import sys, swinkit.models, swinkit.ops.gpu; sys.exit('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
