"""The kernel's source under sanitisers, and for another processor."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from swinkit.ops.cpu.library import runnable

ROOT = Path(__file__).parents[2]


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}")


def build(folder, targets, *definitions):
    subprocess.run(["cmake", "-S", ROOT, "-B", folder, *definitions], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", "2", "--target", *targets], check=True)


@pytest.mark.skipif(sys.platform != "linux" or not runnable(), reason="needs Linux and the kernel")
def test_the_kernel_is_clean_under_sanitisers(tmp_path):
    need("cmake", "g++")
    build(tmp_path, runnable(), "-DCMAKE_CXX_COMPILER=g++", "-DSWINKIT_SANITIZE=ON")
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        **os.environ,
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",  # Python never frees everything
        "SWINKIT_TEST_BUILD": str(tmp_path),
    }
    command = [sys.executable, "-m", "pytest", "-qxs", "-k", "not every_window", ROOT / "tests/ops/test_cpu_kernel.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:6000]


def test_the_portable_kernel_compiles_for_arm(tmp_path):
    need("cmake", "aarch64-linux-gnu-g++")
    build(tmp_path, ["all"], "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++", "-DCMAKE_CXX_FLAGS=-Werror")
    assert [path.name for path in tmp_path.glob("*.so")] == ["kernel_portable.so"]
    assembly = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", tmp_path / "kernel_portable.so"], text=True)
    assert "fmla\tv" in assembly  # NEON's fused multiply-add
