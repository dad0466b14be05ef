"""swinkit beside its peers on this processor, in fp32: `python benchmarks/cpu.py [SECTION...]`."""

import argparse
import platform
import re
import tempfile
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median

import matplotlib.cbook
import peers
import scaling
import torch
from PIL import Image
from timing import interleave, lead
from torch import Tensor, nn

import swinkit
from swinkit.ops import kernel_name

Row = tuple[str, str, str, str, str]  # case, ours, against, theirs, ratio


def ratio(ours: list[float], theirs: list[float]) -> str:
    return "{:.2f}x ({:.2f} to {:.2f})".format(*lead(ours, theirs))


def milliseconds(times: list[float]) -> str:
    return f"{median(times) * 1e3:.0f} ms"


def race(case: str, contenders: dict[str, Callable[[], object]], rounds: int, **options: float) -> Iterator[Row]:
    """A row for each peer, fastest first."""
    times = interleave(contenders, rounds, warmup=1, **options)
    ours = times.pop("swinkit")
    for name in sorted(times, key=lambda name: median(times[name])):
        yield case, milliseconds(ours), name, milliseconds(times[name]), ratio(ours, times[name])


def describe(preset: str, size: int, batch: int) -> str:
    return f"{peers.NETWORKS[preset].title}, {size}, batch {batch}"


def inference(cases: list[tuple[str, int, int]], rounds: int) -> Iterator[Row]:
    for preset, size, batch in cases:
        x, models = torch.randn(batch, 3, size, size), {"swinkit": peers.ours(preset), **peers.eager(preset, size)}
        with torch.inference_mode():
            exact = deepcopy(models["swinkit"]).double().eval()(x[:1].double())  # float64 runs the reference
            torch.testing.assert_close(models["swinkit"].eval()(x)[:1].double(), exact, atol=1e-4, rtol=0)
            contenders = {name: partial(model.eval(), x) for name, model in models.items()}
            yield from race(describe(preset, size, batch), contenders, rounds, calls=3 if x.numel() < 3e5 else 1)


def runtimes(rounds: int) -> Iterator[Row]:
    for batch in (1, 8):
        x = torch.randn(batch, 3, 224, 224)
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            contenders = {
                "swinkit": partial(peers.ours("swin_t").eval(), x),
                **peers.runtimes("swin_t", x, Path(folder)),
            }
            yield from race(
                describe("swin_t", 224, batch), contenders, rounds, calls=5 if batch == 1 else 1, settle=0.2
            )


@torch.inference_mode()
def matmul(rounds: int) -> Iterator[Row]:
    model, x, a = peers.ours("swin_t").eval(), torch.randn(8, 3, 224, 224), torch.randn(3072, 3072)
    times = interleave({"ours": partial(model, x), "mm": partial(torch.mm, a, a, out=torch.empty_like(a))}, rounds)
    ours = [seconds / (8 * 2 * 4.49e9) for seconds in times["ours"]]  # 4.49 G multiply-adds an image
    theirs = [seconds / (2 * len(a) ** 3) for seconds in times["mm"]]
    rates = [f"{1e-9 / median(seconds):.0f} GFLOP/s" for seconds in (ours, theirs)]
    yield describe("swin_t", 224, 8), rates[0], "torch.mm, 3072 cubed", rates[1], ratio(ours, theirs)


def step(model: nn.Module, x: Tensor) -> None:
    model.zero_grad()
    nn.functional.cross_entropy(model(x), torch.arange(len(x))).backward()


def kept_bytes(model: nn.Module, x: Tensor) -> int:
    """The memory behind every tensor that autograd saves, apart from the weights."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x)
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


def training(rounds: int) -> Iterator[Row]:
    x, models = torch.randn(8, 3, 224, 224), {"swinkit": peers.ours("swin_t"), **peers.eager("swin_t", 224)}
    case = describe("swin_t", 224, 8)
    yield from race(
        f"{case}, forward and backward", {n: partial(step, m.train(), x) for n, m in models.items()}, rounds
    )
    kept = {name: kept_bytes(model, x) / len(x) / 1e6 for name, model in models.items()}
    ours, leanest = kept.pop("swinkit"), min(kept, key=kept.__getitem__)
    yield (
        f"{case}, kept an image",
        f"{ours:.1f} MB",
        leanest,
        f"{kept[leanest]:.1f} MB",
        f"{ours / kept[leanest]:.2f} of it",
    )


def per_pixel(rounds: int) -> Iterator[Row]:
    name, sizes = scaling.MODELS[0], (1024, 448)
    times = scaling.seconds(name, sizes, rounds)
    large, small = ([seconds / size**2 * 1e6 for seconds in times[str(size)]] for size in sizes)
    yield "Swin-T, 1024, time a megapixel", milliseconds(large), "at 448", milliseconds(small), ratio(small, large)
    big, little = (scaling.peak_bytes(name, size) / size**2 for size in sizes)
    yield "Swin-T, 1024, peak a megapixel", f"{big:.0f} MB", "at 448", f"{little:.0f} MB", f"{big / little:.2f}x"


def predict(rounds: int) -> Iterator[Row]:
    """On enlarged copies of a photo, with grain so that each file is as large as a camera's."""
    model, x, count = peers.ours("swin_t").eval(), torch.randn(8, 3, 224, 224), 64
    photo = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg")).resize((1152, 896))

    @torch.inference_mode()
    def bare() -> None:
        for _ in range(count // len(x)):
            model(x)

    with tempfile.TemporaryDirectory() as folder:
        for index in range(count):
            grain = Image.merge("RGB", [Image.effect_noise(photo.size, 64)] * 3)
            Image.blend(photo, grain, 0.1).save(Path(folder, f"{index}.jpg"), quality=90)
        contenders = {"swinkit": lambda: list(swinkit.predict(model, folder, device="cpu")), "the bare model": bare}
        yield from race(f"predict, {count} JPEGs of 1 megapixel", contenders, rounds)


SECTIONS: dict[str, Callable[[int], Iterator[Row]]] = {
    "swin": partial(inference, [("swin_t", 224, 1), ("swin_t", 224, 8)]),
    "large": partial(inference, [("swin_t", 1024, 1)]),
    "others": partial(
        inference, [("swinv2_t", 256, 1), ("swin_b_384", 384, 1), ("vit_b16", 224, 1), ("vit_b16", 224, 8)]
    ),
    "runtimes": runtimes,
    "matmul": matmul,
    "training": training,
    "per-pixel": per_pixel,
    "predict": predict,
}


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "timm", "torchvision", "transformers"))
    kernel = kernel_name(torch.device("cpu"))
    return (
        f"{names[0] if names else platform.processor()}, {torch.get_num_threads()} threads, {kernel} kernel; {versions}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}, figure; all by default"
    )
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--figure", type=Path, default=Path("scaling.png"), help="where the figure goes")
    arguments = parser.parse_args()
    sections = arguments.sections or [*SECTIONS, "figure"]
    if unknown := set(sections) - {*SECTIONS, "figure"}:
        parser.error(f"no section is named {unknown.pop()!r}")

    print(machine())
    if "runtimes" in sections:
        print(", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "openvino")))
    print("\n| Case | swinkit | Against | Theirs | Ratio (quartiles) |\n|---|---|---|---|---|")
    for name in filter(SECTIONS.__contains__, sections):
        for row in SECTIONS[name](arguments.rounds):
            print(f"| {' | '.join(row)} |", flush=True)
    if "figure" in sections:
        scaling.draw(arguments.figure)
        print(f"\nTime and memory against image size: {arguments.figure}")


if __name__ == "__main__":
    main()
