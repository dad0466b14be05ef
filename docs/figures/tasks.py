"""Draws the README's picture from swinkit's own: `python docs/figures/tasks.py SEGMENTER DETECTOR CELLS.jpg`.

The segmenter is trained on CamVid and the detector on BCCD, of which CELLS.jpg is a validation image.
"""

import sys
import tempfile
from importlib.resources import files
from pathlib import Path

from matplotlib.cbook import get_sample_data
from PIL import Image

import swinkit

HEIGHT, GAP = 420, 12


def drawn(model: str, image: object, pattern: str) -> Image.Image:
    with tempfile.TemporaryDirectory() as folder:
        swinkit.predict(model, str(image), out=folder)
        with Image.open(next(Path(folder).rglob(pattern))) as picture:
            return picture.resize((picture.width * HEIGHT // picture.height, HEIGHT), Image.Resampling.LANCZOS)


def main(segmenter: str, detector: str, cells: str) -> None:
    panels = [
        drawn("swin_t", get_sample_data("grace_hopper.jpg", asfileobj=False), "*.png"),
        drawn(segmenter, files("sklearn.datasets.images") / "china.jpg", "*.overlay.jpg"),
        drawn(detector, cells, "*.png"),
    ]
    page, left = Image.new("RGB", (sum(panel.width + GAP for panel in panels) - GAP, HEIGHT), "white"), 0
    for panel in panels:
        page.paste(panel, (left, 0))
        left += panel.width + GAP
    page.save(Path(__file__).with_name("tasks.jpg"), quality=90, subsampling=0)


if __name__ == "__main__":
    main(*sys.argv[1:])
