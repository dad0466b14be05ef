"""Masks as pictures. A mask is an (H, W) array of class indices, and any other value is left uncoloured."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from swinkit.tasks.drawing import Colour, add_legend

OPACITY = 0.55
_GAP = 6  # pixels between panels


def overlay(picture: Image.Image, mask: np.ndarray, colours: Sequence[Colour], opacity: float = OPACITY) -> Image.Image:
    """The mask, which may have another size, painted over an RGB picture."""
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int)
        for old, new in zip(mask.shape, (picture.height, picture.width), strict=True)
    )
    mask = mask[np.ix_(rows, columns)]
    known = (mask >= 0) & (mask < len(colours))
    painted = Image.fromarray(np.array(colours, np.uint8)[np.where(known, mask, 0)])
    return Image.composite(Image.blend(picture, painted, opacity), picture, Image.fromarray(known))


def with_legend(picture: Image.Image, entries: Sequence[tuple[str, Colour, float]]) -> Image.Image:
    """The picture above each class's name, colour and share of the pixels."""
    return add_legend(picture, [(name, colour, percent(share)) for name, colour, share in entries])


def percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.0005 else "<0.1%"


def side_by_side(*panels: Image.Image) -> Image.Image:
    step = panels[0].width + _GAP
    strip = Image.new("RGB", (len(panels) * step - _GAP, panels[0].height), "white")
    for index, panel in enumerate(panels):
        strip.paste(panel, (index * step, 0))
    return strip
