"""Masks as pictures. A mask is an (H, W) array of class indices, and any other value is left uncoloured."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from swinkit.tasks.drawing import Colour, font, truncate_text

OPACITY = 0.55
MAX_ENTRIES = 24  # in a legend
_GAP = 6  # pixels between panels


def picture_of(image: Tensor, long_side: int) -> Image.Image:
    """A loaded (C, H, W) image in RGB, with its long side at this length. Of many bands it shows the first three."""
    size = [max(round(side * long_side / max(image.shape[1:])), 1) for side in image.shape[1:]]
    small = F.interpolate(image[None, : 3 if len(image) >= 3 else 1], size, mode="bilinear", antialias=True)[0]
    if small.is_floating_point():
        small = (small.clamp(0, 1) * 255).round().to(torch.uint8)
    return Image.fromarray(small.expand(3, -1, -1).permute(1, 2, 0).numpy())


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
    """The picture above each class's name, colour and share. The first entries are shown, and the rest counted."""
    typeface = font(em := max(max(picture.size) // 70, 15))
    line, width = round(1.6 * em), max(picture.width, 16 * em)
    columns = width // (15 * em)
    shown = entries[: MAX_ENTRIES - 1] if len(entries) > MAX_ENTRIES else entries
    rows, step = -(-min(len(entries), MAX_ENTRIES) // columns), width // columns
    page = Image.new("RGB", (width, picture.height + rows * line + em), "white")
    page.paste(picture, ((width - picture.width) // 2, 0))
    pen = ImageDraw.Draw(page)

    def corner(rank: int) -> tuple[int, int]:
        return rank // rows * step + em // 2, picture.height + em // 2 + rank % rows * line + line // 2

    for rank, (name, colour, share) in enumerate(shown):
        x, y = corner(rank)
        pen.rectangle((x, y - em // 2, x + em, y + em // 2), fill=colour, outline="black")
        pen.text(
            (x + 1.5 * em, y), truncate_text(name, typeface, step - 7 * em), fill="black", font=typeface, anchor="lm"
        )
        pen.text((x + step - 1.5 * em, y), percent(share), fill="#555555", font=typeface, anchor="rm")
    if hidden := len(entries) - len(shown):
        pen.text(corner(len(shown)), f"and {hidden} more", fill="#555555", font=typeface, anchor="lm")
    return page


def percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.0005 else "<0.1%"


def side_by_side(*panels: Image.Image) -> Image.Image:
    step = panels[0].width + _GAP
    strip = Image.new("RGB", (len(panels) * step - _GAP, panels[0].height), "white")
    for index, panel in enumerate(panels):
        strip.paste(panel, (index * step, 0))
    return strip
