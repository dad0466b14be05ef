"""The pointing game: with two photos side by side, does the heat map for one's class peak in that photo's half?

The photos are in folders named by class. They are shuffled and paired off, so none is used twice, and each is cut to a
square. Both classes of every pair count, whatever the model predicts. A blank map is a miss, and chance is 50%.
"""

import argparse
import random
from pathlib import Path

from PIL import Image, ImageOps

import swinkit

SIDE = 256
SIZES = {"the model's own input": None, "input of 224 x 448": (224, 448)}


def side_by_side(paths: list[Path]) -> Image.Image:
    pair = Image.new("RGB", (2 * SIDE, SIDE))
    for half, path in enumerate(paths):
        with Image.open(path) as photo:
            pair.paste(ImageOps.fit(photo.convert("RGB"), (SIDE, SIDE)), (half * SIDE, 0))
    return pair


def play(model, data: Path, pairs: int, seed: int, size: tuple[int, int] | None) -> list[list[bool]]:
    """For each pair, whether the left and the right class were hits."""
    photos = [min(folder.glob("[!.]*")) for folder in sorted(data.glob("[!.]*")) if folder.is_dir()]
    if len(photos) < 2 * pairs:
        raise SystemExit(f"{pairs} pairs need {2 * pairs} class folders, and {data} has {len(photos)}.")
    random.Random(seed).shuffle(photos)
    hits = []
    for start in range(0, 2 * pairs, 2):
        paths = photos[start : start + 2]
        pair = side_by_side(paths)
        maps = [next(swinkit.explain(model, pair, label=path.parent.name, size=size)).heat_map for path in paths]
        hits.append([bool(heat.any() and heat.max(0).argmax() // SIDE == half) for half, heat in enumerate(maps)])
    return hits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="swin_t")
    parser.add_argument("--pairs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    model = swinkit.load(args.model)
    for name, size in SIZES.items():
        hits = play(model, args.data, args.pairs, args.seed, size)
        maps, both = sum(map(sum, hits)), sum(map(all, hits))
        print(f"{args.model}, {name}: {maps} of {2 * len(hits)} maps hit; both do in {both} of {len(hits)} pairs")


if __name__ == "__main__":
    main()
