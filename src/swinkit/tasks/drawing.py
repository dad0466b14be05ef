"""What all drawings share: fonts, the classes' colours, text that is safe to draw, and legends."""

import colorsys
import io
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from swinkit._files import atomic_path
from swinkit._log import log

Colour = tuple[int, int, int]

MAX_LEGEND_ENTRIES = 24
_MAX_CHARACTERS = 200
_DISTINCT = "2f7ed8 f28f1c 2ca02c d62728 9467bd 17becf e377c2 e6d11a 8c564b 9be564 1a3d8f ff9896 0b7a75 c5b0d5 7a1f5c"


def font(size: int = 15, text: str = "") -> ImageFont.FreeTypeFont:
    """Matplotlib's font, which covers many more scripts than Pillow's own, or an installed one if `text` needs it."""
    return _open_font(_font_file_for(_one_line(text)), size)


def truncate_text(text: str, typeface: ImageFont.FreeTypeFont, width: float) -> str:
    """One printable line, cut short with an ellipsis where it is wider than `width` pixels.

    A character that the font lacks is spelled as its code, since all of those would be drawn as the same empty box.
    """
    text = _one_line(text)
    missing = _missing_characters(str(typeface.path), text)
    text = "".join(ascii(character)[1:-1] if character in missing else character for character in text)
    while len(text) > 1 and typeface.getlength(text) > width:
        text = text[:-2] + "…"
    return text


def draw_text(
    pen: ImageDraw.ImageDraw, start: tuple[float, float], text: str, width: float, size: int = 15, fill: str = "black"
) -> None:
    """A user's text on one line, whose left middle is at `start`."""
    typeface = font(size, text)
    pen.text(start, truncate_text(text, typeface, width), fill=fill, font=typeface, anchor="lm")


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text[:_MAX_CHARACTERS])


@cache
def _open_font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)


@lru_cache(4096)
def _font_file_for(text: str) -> str:
    import matplotlib

    own = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))
    if not _missing_characters(own, text):
        return own
    if found := next((file for file in _installed_fonts() if not _missing_characters(file, text)), None):
        return found
    _warn_of_missing_font()
    return own


def _missing_characters(file: str, text: str) -> set[str]:
    return set() if text.isascii() else set(text) - _characters_in(file)


@lru_cache(16)
def _characters_in(file: str) -> frozenset[str]:
    from matplotlib.ft2font import FT2Font

    return frozenset(map(chr, FT2Font(file).get_charmap()))


@cache
def _installed_fonts() -> list[str]:
    """The upright fonts of normal weight that Pillow can scale, the largest first, since those cover the most."""
    from matplotlib.font_manager import findSystemFonts

    found = []
    for file in findSystemFonts():
        with suppress(OSError):
            family, style = ImageFont.truetype(file, 15).getname()
            is_placeholder = "lastresort" in str(family).lower().replace(" ", "")  # it has a box for every character
            if style in ("Regular", "Book", "Medium", "Normal", "Roman", "W3") and not is_placeholder:
                found.append(file)
    return sorted(found, key=lambda file: (-Path(file).stat().st_size, file))


@cache
def _warn_of_missing_font() -> None:
    log.warning(
        "No installed font has all the labels' characters, so the pictures show the codes of those it lacks. "
        "Install one for that script, such as Noto Sans CJK for Chinese, Japanese and Korean."
    )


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


def add_legend(picture: Image.Image, entries: Sequence[tuple[str, Colour, str]]) -> Image.Image:
    """The picture above each class's name, colour and figure. The first entries are shown, and the rest counted."""
    em = max(max(picture.size) // 70, 15)
    line, width = round(1.6 * em), max(picture.width, 16 * em)
    columns = width // (15 * em)
    shown = entries[: MAX_LEGEND_ENTRIES - 1] if len(entries) > MAX_LEGEND_ENTRIES else entries
    rows, step = -(-min(len(entries), MAX_LEGEND_ENTRIES) // columns), width // columns
    page = Image.new("RGB", (width, picture.height + rows * line + em), "white")
    page.paste(picture, ((width - picture.width) // 2, 0))
    pen = ImageDraw.Draw(page)
    figures_end = 1.4 * em + max((font(em).getlength(figure) for _, _, figure in shown), default=0)

    def corner(rank: int) -> tuple[int, int]:
        return rank // rows * step + em // 2, picture.height + em // 2 + rank % rows * line + line // 2

    for rank, (name, colour, figure) in enumerate(shown):
        x, y = corner(rank)
        # The figure stands between the swatch and the name, where it cannot be read as the next column's.
        pen.rectangle((x, y - em // 2, x + em, y + em // 2), fill=colour, outline="black")
        pen.text((x + figures_end, y), figure, fill="#555555", font=font(em), anchor="rm")
        draw_text(pen, (x + figures_end + em / 2, y), name, step - figures_end - 2 * em, em)
    if hidden := len(entries) - len(shown):
        draw_text(pen, corner(len(shown)), f"and {hidden} more", step, em, "#555555")
    return page


def picture_of(image: Tensor, long_side: int) -> Image.Image:
    """A loaded (C, H, W) image in RGB, with its long side at this length. Of many bands it shows the first three."""
    size = [max(round(side * long_side / max(image.shape[1:])), 1) for side in image.shape[1:]]
    small = F.interpolate(image[None, : 3 if len(image) >= 3 else 1], size, mode="bilinear", antialias=True)[0]
    if small.is_floating_point():
        small = (small.clamp(0, 1) * 255).round().to(torch.uint8)
    return Image.fromarray(small.expand(3, -1, -1).permute(1, 2, 0).numpy())


def save_picture(picture: Image.Image, path: Path, overwrite: bool) -> None:
    """As a JPEG if its name says so, or else as a PNG that is compressed lightly for speed."""
    encoded = io.BytesIO()  # given a file, Pillow's JPEG encoder does not notice that a full disk cut it short
    if path.suffix == ".jpg":
        picture.save(encoded, "JPEG", quality=90, subsampling=0)
    else:
        picture.save(encoded, "PNG", compress_level=1)
    with atomic_path(path, overwrite) as draft:
        draft.write_bytes(encoded.getbuffer())
