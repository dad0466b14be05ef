"""Pictures and folders of them, for the tests of reading and of the commands."""

import zlib

import numpy as np
from PIL import Image


def picture(height=40, width=56, seed=0):
    """Smooth colour with fine noise, (H, W, 3) uint8, which every flip and rotation changes."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(30, 226, (4, 5, 3), np.uint8)).resize((width, height), Image.BILINEAR)
    return (np.asarray(coarse) + rng.integers(-20, 21, (height, width, 3))).astype(np.uint8)


def write_images(root, names):
    """A different picture under each name."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture(seed=zlib.crc32(name.encode(errors="replace")))).save(root / name, "PNG")
    return root


def touch(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root
