"""The eight EXIF orientations, which TIFF shares."""

from typing import NamedTuple

from PIL import Image

from swinkit.data.readers.base import P, Size


class Steps(NamedTuple):
    """What turns a stored image upright, in this order."""

    transpose: bool = False
    flip_vertical: bool = False
    flip_horizontal: bool = False
    pillow: Image.Transpose | None = None  # all three as one Pillow operation


_STEPS = {
    2: Steps(False, False, True, Image.Transpose.FLIP_LEFT_RIGHT),
    3: Steps(False, True, True, Image.Transpose.ROTATE_180),
    4: Steps(False, True, False, Image.Transpose.FLIP_TOP_BOTTOM),
    5: Steps(True, False, False, Image.Transpose.TRANSPOSE),
    6: Steps(True, False, True, Image.Transpose.ROTATE_270),
    7: Steps(True, True, True, Image.Transpose.TRANSVERSE),
    8: Steps(True, True, False, Image.Transpose.ROTATE_90),
}


def steps_for(orientation: int) -> Steps:
    """No steps for 1, which is upright, or for an invalid value."""
    return _STEPS.get(orientation, Steps())


def upright_size(stored: Size, orientation: int) -> Size:
    return stored[::-1] if steps_for(orientation).transpose else stored


def make_upright(pixels: P, orientation: int) -> P:
    """An array has its rows and columns first, and the result is a view of it."""
    steps = steps_for(orientation)
    if isinstance(pixels, Image.Image):
        return pixels if steps.pillow is None else pixels.transpose(steps.pillow)
    if steps.transpose:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if steps.flip_vertical else 1, :: -1 if steps.flip_horizontal else 1]
