"""Boxes, their labels and their masks, drawn on a picture."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter

from swinkit.data.objects.patches import patch_of
from swinkit.data.objects.rle import Rle
from swinkit.tasks.drawing import Colour, add_legend, colour_of, font, text_colour_on, truncate_text

PICTURE_SIDE = 1280
_SMALLEST_SIDE = 400  # a smaller picture is enlarged, or its labels would hide it
_MOST_COVERED = 0.2  # the share of the picture that tags may cover; a more crowded one gets none
_MOST_HIDDEN = 0.25  # the share of an object's box that a tag may cover

Rectangle = tuple[float, float, float, float]


def draw_objects(
    picture: Image.Image,
    boxes: np.ndarray | Sequence[Sequence[float]],
    labels: np.ndarray | Sequence[int],
    texts: Sequence[str],
    masks: Sequence[Rle | None] | None = None,
    *,
    faint: np.ndarray | Sequence[bool] | None = None,
    longest: int | None = None,
    size: tuple[int, int] | None = None,
    names: Sequence[str] | None = None,
    palette: Sequence[Colour] | None = None,
) -> Image.Image:
    """A copy with the objects on it, the first on top, no longer than `longest`. `faint` ones are drawn thin and pale.

    The boxes are in the pixels of an image whose height and width are `size`: by default, the picture's own.
    Texts that would hide objects are left out. With the classes' `names`, a legend then counts each colour.
    """
    height, width = size or (picture.height, picture.width)
    scale = min(max(*picture.size, _SMALLEST_SIDE), longest or np.inf) / max(picture.size)
    page = picture.convert("RGB").resize([max(round(side * scale), 1) for side in picture.size])
    corners = (np.reshape(boxes, (-1, 4)) * np.tile((page.width / width, page.height / height), 2)).round().tolist()
    pale = [False] * len(corners) if faint is None else list(faint)
    of_class = {label: palette[label] if palette else colour_of(label) for label in labels}
    colours = [_lighten(of_class[label]) if weak else of_class[label] for label, weak in zip(labels, pale, strict=True)]
    for mask, colour in reversed(list(zip(masks or (), colours, strict=False))):
        if mask:
            _draw_mask(page, mask, colour)
    pen, line = ImageDraw.Draw(page), max(round(max(page.size) / 400), 2)
    for (left, top, right, bottom), colour, weak in reversed(list(zip(corners, colours, pale, strict=True))):
        edges = left, top, max(right - 1, left), max(bottom - 1, top)
        thickest = max(int(min(right - left, bottom - top)) // 6, 1)  # or the outline would fill a small box
        pen.rectangle(edges, outline=colour, width=1 if weak else min(line, thickest))
    if _draw_tags(page, corners, colours, texts) or not names:
        return page
    counts = Counter(map(int, labels)).most_common()
    return add_legend(page, [(names[label], of_class[label], f"{count:,}") for label, count in counts])


def _lighten(colour: Colour) -> Colour:
    red, green, blue = ((part + 255) // 2 for part in colour)
    return red, green, blue


def _draw_mask(page: Image.Image, mask: Rle, colour: Colour) -> None:
    """A tint with a solid rim, which separates neighbours of one class."""
    top, left, patch = patch_of(mask)  # the whole mask may be far larger than the page
    starts, picked = [], []
    for start, length, old, new in zip((top, left), patch.shape, mask["size"], page.size[::-1], strict=True):
        centres = (2 * np.arange(new) + 1) * old // (2 * new) - start
        first, last = centres.searchsorted((0, length)).tolist()
        starts.append(first - 1)
        picked.append(centres[first:last])
    inside = Image.fromarray(np.pad(patch[np.ix_(*picked)], 1) * np.uint8(255))
    rim = ImageChops.subtract(inside, inside.filter(ImageFilter.MinFilter(3)))
    page.paste(colour, (starts[1], starts[0]), ImageChops.lighter(inside.point(lambda value: value * 2 // 5), rim))


def _draw_tags(page: Image.Image, boxes: list[Rectangle], colours: list[Colour], texts: Sequence[str]) -> bool:
    """Each tag goes at a corner of its box where it hides no object and no other tag. Tells whether all were drawn."""
    size = min(max(round(max(page.size) / 55), 11), 18)
    pen, high = ImageDraw.Draw(page), size + 4
    typical_width = 0.6 * size  # of a character
    lengths = (min(len(text) * typical_width, page.width / 2) for text in texts)
    if sum(lengths) * high > _MOST_COVERED * page.width * page.height:
        return False
    objects, tags, drew_all = np.reshape(boxes, (-1, 4)), np.empty((0, 4)), True
    areas = (objects[:, 2:] - objects[:, :2]).prod(1)
    for (left, top, right, bottom), colour, whole in zip(boxes, colours, texts, strict=True):
        typeface = font(size, whole)
        if not (text := truncate_text(whole, typeface, page.width / 2)):
            continue
        wide = typeface.getlength(text) + 6
        for x, y in ((x, y) for x in (left, right - wide) for y in (top - high, top, bottom - high, bottom)):
            x, y = max(min(x, page.width - wide), 0), max(min(y, page.height - high), 0)
            tag = x, y, x + wide, y + high
            if not _overlaps(tag, tags).any() and (_overlaps(tag, objects) <= _MOST_HIDDEN * areas).all():
                tags = np.vstack((tags, tag))
                pen.rectangle((x, y, x + wide - 1, y + high - 1), fill=colour)
                pen.text((x + 3, y + high / 2), text, fill=text_colour_on(colour), font=typeface, anchor="lm")
                break
        else:
            drew_all = False
    return drew_all


def _overlaps(one: Rectangle, others: np.ndarray) -> np.ndarray:
    """The area that it shares with each."""
    return (np.minimum(one[2:], others[:, 2:]) - np.maximum(one[:2], others[:, :2])).clip(0).prod(1)
