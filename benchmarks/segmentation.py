"""UperNet beside transformers, and its time and memory on large images: `python benchmarks/segmentation.py`."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from copy import deepcopy
from functools import partial
from itertools import product
from pathlib import Path

import torch
from PIL import Image

import swinkit

CLASSES = 150


@torch.inference_mode()
def speed(rounds: int) -> None:
    """The paper's size on the same weights. transformers would run an auxiliary head, so neither model has one."""
    import transformers
    from cpu import machine, race

    ours, x = swinkit.create("upernet_swin_t", num_classes=CLASSES, auxiliary_width=0), torch.randn(1, 3, 512, 512)
    with tempfile.TemporaryDirectory() as folder:
        swinkit.convert(ours.eval(), Path(folder, "model"), to="transformers")
        theirs = transformers.UperNetForSemanticSegmentation.from_pretrained(Path(folder, "model")).eval()
        relaid = deepcopy(theirs).to(memory_format=torch.channels_last)
        expected = theirs(x).logits
        assert (ours(x) - expected).abs().max() < 1e-3 * expected.abs().max()
        contenders = {
            "swinkit": partial(ours, x),
            "transformers": partial(theirs, x),
            "transformers, channels last": partial(relaid, x.contiguous(memory_format=torch.channels_last)),
        }
        print(f"{machine()}\n\n| Case | swinkit | Against | Theirs | Ratio (quartiles) |\n|---|---|---|---|---|")
        for row in race("UperNet, Swin-T, 512", contenders, rounds):
            print(f"| {' | '.join(row)} |", flush=True)


def large(sides: list[int], model: str | None) -> None:
    """Each image gets a process of its own, which reads a JPEG and writes the mask and the overlay."""
    import matplotlib.cbook

    photo = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
    print("\n| Image | Seconds | Seconds a megapixel | CPU seconds a megapixel | Peak memory |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        if model is None:
            narrow = {"width": 24, "depths": (1, 1, 1, 1), "heads": (1, 2, 4, 8), "head_width": 32}
            model = str(Path(folder, "model"))
            swinkit.save(swinkit.create("upernet_swin_t", num_classes=CLASSES, **narrow), model)
        for side in sides:
            image, path = Image.new("RGB", (side, side)), Path(folder, f"{side}.jpg")
            for top, left in product(range(0, side, photo.height), range(0, side, photo.width)):
                image.paste(photo, (left, top))
            image.save(path)
            command = [sys.executable, __file__, "--model", model, "--measure", str(path)]
            wall, cpu, peak = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            rates = " | ".join(f"{seconds / side**2 * 1e6:.2f}" for seconds in (wall, cpu))
            print(f"| {side:,} x {side:,} | {wall:.1f} | {rates} | {peak / 1e9:.2f} GB |", flush=True)


def measure(model: str, image: Path) -> None:
    """Linux only. The peak is the whole process's resident memory, with Python and torch."""
    loaded = swinkit.load(model)
    wall, cpu = time.perf_counter(), time.process_time()
    (result,) = swinkit.predict(loaded, image, out=image.with_suffix(""), resize=0, device="cpu")
    seconds = time.perf_counter() - wall, time.process_time() - cpu
    assert result.error is None
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(json.dumps([*seconds, int(kibibytes) * 1024]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", nargs="?", choices=("speed", "large"), help="both by default")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--sides", type=int, nargs="+", default=[2000, 4000, 8000])
    parser.add_argument("--model", help="for the large images, in place of a narrow one with random weights")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if arguments.measure:
        measure(arguments.model, arguments.measure)
        return
    if arguments.section != "large":
        speed(arguments.rounds)
    if arguments.section != "speed":
        large(arguments.sides, arguments.model)


if __name__ == "__main__":
    main()
