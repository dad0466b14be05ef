"""How busy `train` keeps a CUDA GPU: `python benchmarks/gpu_epoch.py PHOTOS`. It needs nvidia-ml-py.

The JPEGs under PHOTOS are repeated to make a classification set. The figures are those of the last epoch's steps: the
share of the time in which the driver saw a kernel run, and the images a second.
"""

import argparse
import io
import itertools
import json
import statistics
import tempfile
import threading
import time
from pathlib import Path

import torch
from PIL import Image

import swinkit
from swinkit.training.learner import Learner


def write_data(photos: Path, root: Path, count: int) -> None:
    """The photos get ImageNet's usual size and weight. A number after its end makes each copy a different file."""
    files = []
    for path in sorted(photos.rglob("*.jpg"))[:100]:
        Image.open(path).convert("RGB").resize((500, 375)).save(buffer := io.BytesIO(), "JPEG", quality=96)
        files.append(buffer.getvalue())
    for index, content in enumerate(itertools.islice(itertools.cycle(files), count + 100)):
        folder = root / ("train" if index < count else "val") / f"class{index % 10}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{index}.jpg").write_bytes(content + str(index).encode())


def measure(data: Path, out: Path, **options: object) -> tuple[float, float]:
    starts, samples, done, step = [], [], threading.Event(), Learner.step

    def sample() -> None:
        while not done.wait(0.05):
            samples.append((time.monotonic(), torch.cuda.utilization()))

    Learner.step = lambda *arguments: starts.append(time.monotonic()) or step(*arguments)
    threading.Thread(target=sample, daemon=True).start()
    try:
        swinkit.train(data, out, device="cuda", epochs=2, **options)
    finally:
        Learner.step = step
        done.set()
    first, last = starts[len(starts) // 2], starts[-1]
    line = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    return statistics.mean(busy for moment, busy in samples if first <= moment <= last), line["images_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure how busy `train` keeps a CUDA GPU.")
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", action="append", help="a preset, which gets random weights; default: swin_t")
    parser.add_argument("--batch-size", type=int, action="append", help="default: 64")
    parser.add_argument("--images", type=int, default=20_480)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_data(options.photos, Path(folder, "data"), options.images)
        for model, batch in itertools.product(options.model or ["swin_t"], options.batch_size or [64]):
            out = Path(folder, f"{model}-{batch}")
            busy, speed = measure(
                Path(folder, "data"), out, model=model, scratch=True, batch_size=batch, rand_augment=5
            )
            print(f"{model}, batch {batch}: the GPU is busy {busy:.0f}% of the time, at {speed:,.0f} images a second")


if __name__ == "__main__":
    main()
