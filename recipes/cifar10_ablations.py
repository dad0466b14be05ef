"""The Swin paper's ablations, on a small Swin: `python recipes/cifar10_ablations.py cifar10/ runs/ablations`.

Each run takes minutes on one core, and an interrupted one resumes. docs/experiments.md has the results.
"""

import argparse
import csv
from pathlib import Path

import torch

import swinkit

SMALL = {"width": 32, "depths": (2, 2, 2), "heads": (2, 4, 8)}
RUNS = {  # name: (seed, changes to the model's config)
    "baseline": (0, {}),
    "second-seed": (1, {}),
    "no-shift": (0, {"shift": False}),
    "no-positions": (0, {"position": "none"}),
    "absolute-positions": (0, {"position": "absolute"}),
}


def list_images(data: Path, table: Path, per_class: int) -> None:
    """Write a CSV file that lists the first `per_class` training images of each class, and all the test images."""
    table.parent.mkdir(parents=True, exist_ok=True)
    with table.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "split"])
        for split, most in (("train", per_class), ("test", None)):
            for folder in sorted((data / split).resolve().glob("*/")):
                writer.writerows([image, folder.name, split] for image in sorted(folder.iterdir())[:most])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--per-class", type=int, default=2500)
    arguments = parser.parse_args()
    table = arguments.out / "images.csv"
    list_images(arguments.data, table, arguments.per_class)
    for name, (seed, fields) in RUNS.items():
        torch.manual_seed(seed)
        model = swinkit.create("swin_cifar", **SMALL, **fields)
        out = arguments.out / name
        swinkit.train(table, out, model=model, scratch=True, epochs=arguments.epochs, seed=seed, resume=True)
    print(f"Now run: swinkit compare {arguments.out}/*/")


if __name__ == "__main__":
    main()
