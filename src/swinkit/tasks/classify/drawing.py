"""An image's labels, drawn under it."""

from collections.abc import Sequence

from PIL import Image, ImageDraw

from swinkit.tasks.classify.results import Label, labels_to_show
from swinkit.tasks.drawing import draw_text, font

PICTURE_SIDE = 640


def draw_labels(labels: Sequence[Label], picture: Image.Image) -> Image.Image:
    """The picture above a bar for each of the best labels."""
    labels, line, typeface = labels_to_show(labels), 26, font()
    width = max(picture.width, 360)
    page = Image.new("RGB", (width, picture.height + line * len(labels) + 8), "white")
    page.paste(picture, ((width - picture.width) // 2, 0))
    pen = ImageDraw.Draw(page)
    for rank, label in enumerate(labels):
        middle = picture.height + 4 + line * rank + line // 2
        pen.rectangle((4, middle - 11, width - 5, middle + 11), fill="#f0f2f5")
        pen.rectangle((4, middle - 11, 4 + (width - 9) * label.score, middle + 11), fill="#a8cdf0")
        draw_text(pen, (10, middle), label.label, width - 90)
        pen.text((width - 10, middle), f"{label.score:.1%}", fill="black", font=typeface, anchor="rm")
    return page
