"""What all drawings share: the font, the classes' colours, and text that is safe to draw."""

import colorsys
from functools import cache
from pathlib import Path

from PIL import Image, ImageFont

from swinkit._files import atomic_path

Colour = tuple[int, int, int]

_DISTINCT = "2f7ed8 f28f1c 2ca02c d62728 9467bd 17becf e377c2 e6d11a 8c564b 9be564 1a3d8f ff9896 0b7a75 c5b0d5 7a1f5c"


@cache
def font(size: int = 15) -> ImageFont.FreeTypeFont:
    """Matplotlib's font covers many more scripts than Pillow's own."""
    import matplotlib

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)


def truncate_text(text: str, typeface: ImageFont.FreeTypeFont, width: float) -> str:
    """One printable line, cut short with an ellipsis where it is wider than `width` pixels."""
    text = "".join(character if character.isprintable() else " " for character in text[:200])
    while len(text) > 1 and typeface.getlength(text) > width:
        text = text[:-2] + "…"
    return text


def colour_of(index: int) -> Colour:
    """A class's colour. After the first few, hues step by the golden angle, so that neighbours always differ."""
    if index < len(first := _DISTINCT.split()):
        red, green, blue = bytes.fromhex(first[index])
    else:
        shade = colorsys.hsv_to_rgb(index * 0.618034 % 1, (0.85, 0.55)[index % 2], (0.95, 0.75, 0.55)[index % 3])
        red, green, blue = (round(255 * part) for part in shade)
    return red, green, blue


def text_colour_on(colour: Colour) -> str:
    """The colour of text that can be read on this one."""
    return "black" if 0.299 * colour[0] + 0.587 * colour[1] + 0.114 * colour[2] > 140 else "white"


def save_picture(picture: Image.Image, path: Path, overwrite: bool) -> None:
    """As a PNG, compressed lightly for speed."""
    with atomic_path(path, overwrite) as draft:
        picture.save(draft, compress_level=1)
