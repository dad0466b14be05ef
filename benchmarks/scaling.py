"""Time and peak memory against image size. Each model and size gets a process of its own, to have its own peak."""

import ctypes
import multiprocessing
import re
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import peers
import torch
from matplotlib.figure import Figure
from timing import Rounds, interleave
from torch import nn

SIZES = (224, 448, 672, 896, 1024)
MODELS = ("Swin-T, swinkit", "Swin-T, timm", "ViT-S/16, swinkit")


def _build(name: str, size: int) -> nn.Module:
    if name == "Swin-T, timm":
        return peers.timm_model("swin_t", size).eval()
    return peers.ours("swin_t" if name.startswith("Swin") else "vit_s16").eval()


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


@torch.inference_mode()
def _peak(name: str, size: int) -> int:
    model, x = _build(name, size), torch.randn(1, 3, size, size)
    model(x)  # brings in the libraries' code and threads
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = _status("VmRSS")
    model(x)
    return _status("VmHWM") - before


def peak_bytes(name: str, size: int) -> int:
    """Resident memory that one forward pass needs beyond the weights and the input. Linux only."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak, name, size).result()


@torch.inference_mode()
def seconds(name: str, sizes: Iterable[int], rounds: int) -> Rounds:
    runs = {str(size): (_build(name, size), torch.randn(1, 3, size, size)) for size in sizes}
    return interleave({size: lambda m=m, x=x: m(x) for size, (m, x) in runs.items()}, rounds, warmup=1)


def draw(file: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    time, memory = figure.subplots(1, 2)
    megapixels = [size**2 / 1e6 for size in SIZES]
    for name in MODELS:
        time.plot(megapixels, [sorted(times)[1] for times in seconds(name, SIZES, 3).values()], "o-", label=name)
        memory.plot(megapixels, [peak_bytes(name, size) / 1e6 for size in SIZES], "o-")
    for axes, label in ((time, "seconds an image"), (memory, "peak MB beyond the weights")):
        axes.set_xticks(megapixels, map(str, SIZES))
        axes.set(xlabel="image side in pixels, spaced by area", ylabel=label, ylim=0)
        axes.grid(alpha=0.3)
    time.legend()
    figure.savefig(file, dpi=110)
