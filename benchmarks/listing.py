"""Processor time to choose a data set's layout and list it, at two sizes, and the files that choosing opens.

    python benchmarks/listing.py [--sizes 10000 100000] [LAYOUT...]

The images are hard links to one tiny file. Masks are listed and paired here, but not scanned, which decodes each once.
"""

import argparse
import json
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
from annotation_files import FORMATS
from PIL import Image

from swinkit.data.layouts.choosing import choose_layout

PHOTO = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
MASK = np.pad(np.full((4, 4), 7, np.uint8), ((1, 3), (6, 2)))
MASK_RUNS = "50 4 58 4 66 4 74 4"
LINKS_TO_ONE_FILE = 30_000  # file systems limit them


def pictures(root: Path, names: Iterable[str], pixels: np.ndarray = PHOTO) -> None:
    first, folders = root, set()
    for index, name in enumerate(names):
        if (path := root / name).parent not in folders:
            path.parent.mkdir(parents=True, exist_ok=True)
            folders.add(path.parent)
        if index % LINKS_TO_ONE_FILE:
            os.link(first, path)
        else:
            Image.fromarray(pixels).save(first := path, "PNG")


def table(root: Path, count: int, header: str, row: Callable[[int], str], name: str = "train.csv") -> None:
    pictures(root, (f"train_images/a{index}.png" for index in range(count)))
    (root / name).write_text("\n".join([header, *map(row, range(count))]))


def pairs(root: Path, count: int, image: str, mask: str) -> None:
    for pattern, pixels in (image, PHOTO), (mask, MASK):
        pictures(root, (pattern.format(case=index // 50, i=index % 50) for index in range(count)), pixels)


def annotated(write: Callable[[Path, int], None], root: Path, count: int) -> None:
    pictures(root, (f"train_images/a{index}.png" for index in range(count)))
    write(root, count)


WRITERS: dict[str, Callable[[Path, int], None]] = {
    "class folders": lambda root, n: pictures(root, (f"class{index % 100}/{index}.png" for index in range(n))),
    "table of paths": lambda root, n: table(root, n, "path,label", lambda i: f"train_images/a{i}.png,c{i % 100}"),
    "table of ids": lambda root, n: table(root, n, "key,kind,patient_id", lambda i: f"a{i},c{i % 100},{i // 5}"),
    "table of numbers": lambda root, n: table(root, n, "id,weight", lambda i: f"a{i},{i / 7}"),
    "JSON Lines": lambda root, n: table(
        root, n, "", lambda i: json.dumps({"file_name": f"train_images/a{i}.png", "label": i % 9}), "metadata.jsonl"
    ),
    "run lengths": lambda root, n: table(root, n, "ImageId,EncodedPixels", lambda i: f"a{i},{MASK_RUNS}"),
    "masks by name": lambda root, n: pairs(root, n, "images/{case}_{i}.png", "masks/{case}_{i}.png"),
    "masks by looks": lambda root, n: pairs(root, n, "case{case}/ct/{i}.png", "case{case}/lesion/{i}_drawn.png"),
    "Cityscapes": lambda root, n: pairs(
        root, n, "leftImg8bit/train/a/{case}_{i}_leftImg8bit.png", "gtFine/train/a/{case}_{i}_gtFine_labelIds.png"
    ),
    **{name: partial(annotated, write) for name, write in FORMATS.items()},
}
opened: set[str] = set()


def measure(root: Path) -> tuple[int, float, int]:
    """The images listed, the seconds taken, and the files opened in choosing."""
    opened.clear()
    start = time.process_time()
    reading = choose_layout(root, "detect" if "EncodedPixels" in _first_line(root / "train.csv") else None)
    files = sum(path.startswith(str(root)) for path in opened)
    if reading.task == "segment":
        reading.parts[0].evidence.add(listed := [])
        images = sum(pair.mask is not None for pair in listed)
    else:
        images = sum(map(len, reading.read().splits.values()))
    return images, time.process_time() - start, files


def _first_line(path: Path) -> str:
    return path.read_text().partition("\n")[0] if path.exists() else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=WRITERS, help=", ".join(WRITERS))
    parser.add_argument("--sizes", nargs="+", type=int, default=[10_000, 100_000])
    arguments = parser.parse_args()
    logging.getLogger("swinkit").setLevel(logging.ERROR)
    sys.addaudithook(lambda event, details: opened.add(str(details[0])) if event == "open" else None)
    print("| Layout |", " | ".join(f"{size:,} images" for size in arguments.sizes), "| Files opened to choose |")
    for name in arguments.layouts:
        cells, most = [], 0
        for size in arguments.sizes:
            with tempfile.TemporaryDirectory() as folder:
                WRITERS[name](Path(folder), size)
                images, seconds, files = measure(Path(folder))
            assert images == size, f"{name}: {images} of {size} images were listed"
            cells.append(f"{seconds:.2f} s")
            most = max(most, files)
        print(f"| {name} |", " | ".join(cells), f"| {most} |", flush=True)


if __name__ == "__main__":
    main()
