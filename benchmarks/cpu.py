"""swinkit beside its peers on this processor: `python benchmarks/cpu.py [SECTION...]`."""

import argparse
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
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
from swinkit.data.preprocess import ImageLoader
from swinkit.ops import kernel_name

Row = tuple[str, str, str, str, str]  # case, ours, against, theirs, ratio
Contenders = dict[str, Callable[[], object]]

TOLERANCES = {"fp32": 1e-4, "bf16": 0.03, "int8": 0.1}  # of the logits' length


def ratio(ours: list[float], theirs: list[float]) -> str:
    return "{:.2f}x ({:.2f} to {:.2f})".format(*lead(ours, theirs))


def milliseconds(times: list[float]) -> str:
    return f"{median(times) * 1e3:.0f} ms"


def race(case: str, ours: Contenders, theirs: Contenders, rounds: int, **options: float) -> Iterator[Row]:
    """For each of our contenders, a row for each peer, fastest first."""
    times = interleave(ours | theirs, rounds, warmup=1, **options)
    for own in ours:
        for name in sorted(theirs, key=lambda name: median(times[name])):
            yield (
                f"{case}, {own}",
                milliseconds(times[own]),
                name,
                milliseconds(times[name]),
                ratio(times[own], times[name]),
            )


def print_rows(rows: Iterable[Row]) -> None:
    """As a Markdown table, each row as soon as it is timed."""
    print("\n| Case | swinkit | Against | Theirs | Ratio (quartiles) |\n|---|---|---|---|---|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def describe(preset: str, size: int, batch: int) -> str:
    return f"{peers.NETWORKS[preset].title}, {size}, batch {batch}"


def optimized(model: nn.Module, x: Tensor) -> Contenders:
    """Each precision that this processor runs as asked, once its logits are known to be near the reference's."""
    exact, contenders = deepcopy(model).double()(x[:1].double()), {}  # float64 runs the reference
    torch.testing.assert_close(model(x[:1]).double(), exact, atol=1e-4, rtol=0)
    for precision in own_precisions():
        fast = swinkit.optimize(model, precision)
        assert (fast(x[:1]) - exact).norm() < TOLERANCES[precision] * exact.norm(), precision
        contenders[f"optimized {precision}"] = partial(fast, x)
    return contenders


def own_precisions() -> list[str]:
    return [name for name, how in swinkit.info(device="cpu")["precisions"].items() if how and how["runs"] == name]


@torch.no_grad()
def inference(cases: list[tuple[str, int, int]], rounds: int) -> Iterator[Row]:
    for preset, size, batch in cases:
        x, model = torch.randn(batch, 3, size, size), peers.ours(preset).eval()
        ours = {"fp32": partial(model, x), **optimized(model, x)}
        theirs = {name: partial(peer.eval(), x) for name, peer in peers.eager(preset, size).items()}
        yield from race(describe(preset, size, batch), ours, theirs, rounds, calls=3 if x.numel() < 3e5 else 1)


@torch.no_grad()
def runtimes(rounds: int) -> Iterator[Row]:
    from runtimes import Runtimes

    for batch in (1, 8):
        x = torch.randn(batch, 3, 224, 224)
        compiled = torch.compile(peers.timm_model("swin_t", 224).eval(), dynamic=False)
        with tempfile.TemporaryDirectory() as folder:
            with redirect_stdout(sys.stderr):  # NNCF's progress bars
                exported = Runtimes(x, Path(folder))
                rivals = {
                    "optimized fp32": exported.fp32() | {"compiled timm": partial(compiled, x)},
                    "optimized bf16": exported.default(),
                    "optimized int8": exported.default() | exported.int8(),
                }
            for name, run in optimized(peers.ours("swin_t").eval(), x).items():
                case = describe("swin_t", 224, batch)
                yield from race(case, {name: run}, rivals[name], rounds, calls=5 if batch == 1 else 1, settle=0.2)


@torch.no_grad()
def heads(rounds: int) -> Iterator[Row]:
    """A whole segmenter. `detection.py` times a detector."""
    model, x = swinkit.create("upernet_swin_t").eval(), torch.randn(1, 3, 512, 512)
    ours = {f"optimized {name}": partial(swinkit.optimize(model, name), x) for name in own_precisions()}
    yield from race("upernet_swin_t, 512 x 512", ours, {"our fp32": partial(model, x)}, rounds)


def register_limit(rounds: int) -> Iterator[Row]:
    """The whole network's rate, beside that of a loop that never leaves the registers."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("register_limit.cpp"), Path(folder, "limit")
        flags = ["-std=c++20", "-O2", "-march=native", "-mtune=generic", "-ffp-contract=fast", "-pthread"]
        subprocess.run(["c++", *flags, source, "-o", program], check=True)
        lines = subprocess.check_output([program, str(torch.get_num_threads())], text=True).splitlines()
    model, work = peers.ours("swin_t"), swinkit.info("swin_t")["multiply_adds"]
    for precision, limit in map(str.split, lines):
        for batch in (1, 8):
            run = partial(swinkit.optimize(model, precision), torch.randn(batch, 3, 224, 224))
            rate = batch * work / median(interleave({"": run}, rounds)[""])
            rates = [f"{value / 1e9:.0f} G multiply-adds/s" for value in (rate, float(limit))]
            case = f"{describe('swin_t', 224, batch)}, optimized {precision}"
            yield case, rates[0], "registers only", rates[1], f"{rate / float(limit):.0%} of it"


def step(model: nn.Module, x: Tensor, bf16: bool) -> None:
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        loss = nn.functional.cross_entropy(model(x), torch.arange(len(x)))
    loss.backward()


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
    for precision in ("fp32", *{"bf16"}.intersection(own_precisions())):
        steps = {name: partial(step, model.train(), x, precision == "bf16") for name, model in models.items()}
        yield from race(case, {f"forward and backward in {precision}": steps.pop("swinkit")}, steps, rounds)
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


@torch.no_grad()
def predict(rounds: int) -> Iterator[Row]:
    """On enlarged copies of a photo, with grain so that each file is as large as a camera's.

    The floor is the bare model's time, plus the processor time of reading the files shared among the cores.
    """
    model, x, count = peers.ours("swin_t").eval(), torch.randn(8, 3, 224, 224), 64
    photo = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg")).resize((1152, 896))
    loader = ImageLoader(model.preprocessing)
    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder, f"{index}.jpg")) for index in range(count)]
        for file in files:
            grain = Image.merge("RGB", [Image.effect_noise(photo.size, 64)] * 3)
            Image.blend(photo, grain, 0.1).save(file, quality=90)
        for precision, net in (("fp32", model), ("int8", swinkit.optimize(model, "int8"))):
            parts = {
                "predict": lambda net=net: list(swinkit.predict(net, folder, device="cpu")),
                "model": lambda net=net: [net(x) for _ in range(count // len(x))],
                "reading": lambda: [loader.prepare(file) for file in files],  # on one thread
            }
            times = interleave(parts, rounds, warmup=1)
            floor = [
                net + read / torch.get_num_threads() for net, read in zip(times["model"], times["reading"], strict=True)
            ]
            case, ours = f"predict, {count} JPEGs of 1 megapixel, {precision}", times["predict"]
            yield case, milliseconds(ours), "the model and the reading", milliseconds(floor), ratio(ours, floor)


SECTIONS: dict[str, Callable[[int], Iterator[Row]]] = {
    "swin": partial(inference, [("swin_t", 224, 1), ("swin_t", 224, 8)]),
    "large": partial(inference, [("swin_t", 1024, 1)]),
    "others": partial(
        inference, [("swinv2_t", 256, 1), ("swin_b_384", 384, 1), ("vit_b16", 224, 1), ("vit_b16", 224, 8)]
    ),
    "runtimes": runtimes,
    "heads": heads,
    "limit": register_limit,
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
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="for every contender")
    parser.add_argument("--figure", type=Path, default=Path("scaling.png"), help="where the figure goes")
    arguments = parser.parse_args()
    sections = arguments.sections or [*SECTIONS, "figure"]
    if unknown := set(sections) - {*SECTIONS, "figure"}:
        parser.error(f"no section is named {unknown.pop()!r}")

    torch.set_num_threads(arguments.threads)
    print(machine())
    if "runtimes" in sections:
        print(", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "openvino", "nncf")))
    print_rows(row for name in sections if name in SECTIONS for row in SECTIONS[name](arguments.rounds))
    if "figure" in sections:
        scaling.draw(arguments.figure)
        print(f"\nTime and memory against image size: {arguments.figure}")


if __name__ == "__main__":
    main()
