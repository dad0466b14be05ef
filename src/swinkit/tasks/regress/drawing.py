"""An image's numbers, drawn under it."""

from collections.abc import Mapping
from itertools import islice

from PIL import Image, ImageDraw

from swinkit.tasks.drawing import font, truncate_text
from swinkit.tasks.regress.results import format_value

PICTURE_SIDE = 640
_MAX_LINES = 20


def draw_values(values: Mapping[str, float], picture: Image.Image) -> Image.Image:
    shown, line, typeface = list(islice(values.items(), _MAX_LINES)), 26, font()
    width = max(picture.width, 360)
    page = Image.new("RGB", (width, picture.height + line * len(shown) + 8), "white")
    page.paste(picture, ((width - picture.width) // 2, 0))
    pen = ImageDraw.Draw(page)
    for row, (name, value) in enumerate(shown):
        text = f"{truncate_text(name, typeface, width - 180)}: {format_value(value)}"
        pen.text((10, picture.height + 4 + line * row + line // 2), text, fill="black", font=typeface, anchor="lm")
    return page
