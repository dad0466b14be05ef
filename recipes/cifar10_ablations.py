"""The Swin paper's ablations, on a small Swin: `python recipes/cifar10_ablations.py cifar10/ runs/ablations`.

Each run takes minutes on one core, and a stopped one goes on where it was. docs/experiments.md has the results.
"""

import argparse
from pathlib import Path

import torch

import swinkit

SMALL = {"width": 32, "depths": (2, 2, 2), "heads": (2, 4, 8)}
RUNS = {  # the seed, and what differs in the model
    "baseline": (0, {}),
    "second-seed": (1, {}),
    "no-shift": (0, {"shift": False}),
    "no-positions": (0, {"position": "none"}),
    "absolute-positions": (0, {"position": "absolute"}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--epochs", type=int, default=1)
    arguments = parser.parse_args()
    for name, (seed, fields) in RUNS.items():
        torch.manual_seed(seed)
        model = swinkit.create("swin_cifar", **SMALL, **fields)
        out = arguments.out / name
        swinkit.train(arguments.data, out, model=model, scratch=True, epochs=arguments.epochs, seed=seed, resume=True)
    print(f"Now run: swinkit compare {arguments.out}/*")


if __name__ == "__main__":
    main()
