"""Compiling the kernel, choosing a build, and the boundary between Python and C++."""

import ctypes
import subprocess
import sys
from pathlib import Path

import pytest
from kernel_builds import ROOT, need

from swinkit import SwinkitError
from swinkit.ops.cpu import builds, structs
from swinkit.ops.cpu.builds import Feature
from swinkit.ops.cpu.library import Library

needs_kernel = pytest.mark.skipif(not builds.runnable(), reason="the CPU kernel is not built")


@needs_kernel
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_features_are_those_that_linux_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    names = {"AVX512": "avx512bw", "NEON_DOT": "asimddp"}
    reported = {feature for feature in Feature if names.get(feature.name, feature.name.lower()) in flags}
    assert set(builds.cpu_features()) == reported


@pytest.mark.parametrize(
    ("features", "missing", "chosen"),
    [
        ("AVX2", None, "avx2"),
        ("AVX2 AVX_VNNI", None, "avx_vnni"),
        ("AVX2 AVX_VNNI", "avx_vnni", "avx2"),
        ("AVX2 AVX512", None, "avx512"),
        ("AVX2 AVX512 AVX512_VNNI", None, "avx512_vnni"),
        ("AVX2 AVX_VNNI AVX512 AVX512_VNNI AVX512_BF16", None, "avx512_bf16"),
        ("AVX2 AVX512 AVX512_VNNI AVX512_BF16", "avx512_bf16", "avx512_vnni"),
        ("AVX2 AVX512 AVX512_VNNI AVX512_BF16 AMX_BF16", None, "avx512_bf16"),
        ("NEON_DOT", None, "neon_dot"),
        ("", None, "portable"),
    ],
)
def test_the_fastest_build_that_is_installed_and_can_run_comes_first(monkeypatch, features, missing, chosen):
    monkeypatch.setattr(builds, "cpu_features", lambda: Feature(sum(Feature[name] for name in features.split())))
    monkeypatch.setattr(builds, "installed", lambda: {name: "" for name in builds.BUILDS if name != missing})
    assert next(iter(builds.runnable())) == chosen


@needs_kernel
@pytest.mark.parametrize("name", ["NormJob", "JobOfAnotherVersion"])
def test_a_library_of_another_version_is_refused(monkeypatch, name):
    grown = type(name, (ctypes.Structure,), {"_fields_": [*structs.NormJob._fields_, ("added", ctypes.c_int64)]})
    monkeypatch.setattr(structs, "SIZE_CHECKED", (grown,))
    with pytest.raises(SwinkitError, match=r"kernel_portable\.so was built from another version"):
        Library("portable", builds.runnable()["portable"])


def test_a_mistyped_field_is_refused():
    with pytest.raises(AttributeError, match="widht"):
        structs.NormJob(widht=3)


@pytest.mark.slow
def test_a_flag_that_the_compiler_lacks_costs_only_its_own_build(tmp_path):
    need("cmake", "g++")
    compiler = tmp_path / "old-g++"
    compiler.write_text('#!/bin/sh\ncase "$*" in *-mavxvnni*) exit 1;; esac\nexec g++ "$@"\n')
    compiler.chmod(0o755)
    subprocess.run(["cmake", "-S", ROOT, "-B", tmp_path, f"-DCMAKE_CXX_COMPILER={compiler}"], check=True)
    targets = subprocess.check_output(["cmake", "--build", tmp_path, "--target", "help"], text=True).split()
    assert set(builds.BUILDS) - set(targets) == {"avx_vnni", "neon_dot"}
