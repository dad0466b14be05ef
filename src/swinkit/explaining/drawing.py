"""Maps as pictures: colour over the photo, with what the model did not see hatched out."""

from collections.abc import Sequence
from functools import cache
from itertools import groupby

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance

from swinkit.explaining.frame import Box, Frame
from swinkit.explaining.probe import BlockAttention, Grid
from swinkit.explaining.results import scale_to_peak
from swinkit.tasks.drawing import draw_text, font, truncate_text

SIDE, PANEL_SIDE = 640, 440  # the long side of a photo: alone, and in a sheet
LINE, GAP, NARROWEST = 24, 8, 360


def draw_heat(photo: Image.Image, frame: Frame, grid: Grid, label: str, score: float) -> Image.Image:
    page = _add_title(_overlay(*_fit(photo, frame, SIDE), grid, smooth=True), label, f"{score:.1%}")
    return _add_colour_bar(page, frame, "" if grid.values.any() else "nothing speaks for this class")


def draw_rollout(photo: Image.Image, frame: Frame, grid: Grid) -> Image.Image:
    """Rollout is far above zero everywhere, so the colour scale starts at its minimum."""
    above = grid._replace(values=grid.values - grid.values.min())
    return _add_colour_bar(
        _add_title(_overlay(*_fit(photo, frame, SIDE), above, smooth=True), "attention rollout", ""), frame, ""
    )


def draw_attention(
    photo: Image.Image, frame: Frame, blocks: Sequence[BlockAttention], pixel: tuple[int, int]
) -> Image.Image:
    """A column for each stage, of its last two blocks: one with plain windows and one with shifted ones."""
    stages = [list(group)[-2:] for _, group in groupby(blocks, lambda attention: attention.stage)]
    panels = [[_attention_panel(photo, frame, attention, pixel) for attention in stage] for stage in stages]
    width, height = (side + GAP for side in panels[0][0].size)
    page = Image.new("RGB", (max(width * len(panels) - GAP, NARROWEST), height * max(map(len, panels)) - GAP), "white")
    for column, stage in enumerate(panels):
        for row, panel in enumerate(stage):
            page.paste(panel, (column * width, row * height))
    return _add_colour_bar(page, frame, f"what pixel {pixel[0]},{pixel[1]} attends to")


def _attention_panel(
    photo: Image.Image, frame: Frame, attention: BlockAttention, pixel: tuple[int, int]
) -> Image.Image:
    point = frame.to_input(*pixel)
    assert point is not None
    shown, small = _fit(photo, frame, PANEL_SIDE)
    x, y = (pixel[0] + 0.5) * shown.width / frame.size[1], (pixel[1] + 0.5) * shown.height / frame.size[0]
    panel, window = _overlay(shown, small, attention.weights, smooth=False), small.window(attention, point)
    pen, (columns, rows) = ImageDraw.Draw(panel, "RGBA"), small.borders(attention)
    for column in columns:
        pen.line((column, rows[0], column, rows[-1]), "#ffffffa0")
    for row in rows:
        pen.line((columns[0], row, columns[-1], row), "#ffffffa0")
    pen.rectangle(window, outline="white", width=2)
    _mark(pen, x, y)

    # An early stage's window is a few pixels wide, so the far corner shows it enlarged.
    left, top, right, bottom = window
    zoom = 0.4 * min(panel.width / (right - left), panel.height / (bottom - top))
    if zoom >= 2:
        inset = _zoom_in(photo, small, attention.weights, window, zoom)
        _mark(ImageDraw.Draw(inset), (x - left) * zoom, (y - top) * zoom)
        ImageDraw.Draw(inset).rectangle((0, 0, inset.width - 1, inset.height - 1), outline="white", width=2)
        corner = (
            (panel.width - inset.width) * (x < panel.width / 2),
            (panel.height - inset.height) * (y < panel.height / 2),
        )
        panel.paste(inset, corner)
    padding = 1 - float(attention.weights.values.sum())
    title = f"stage {attention.stage}, block {attention.block}" + ", shifted" * any(attention.shifts)
    return _add_title(panel, title, f"{padding:.0%} on padding" if padding >= 0.01 else "")


def _zoom_in(photo: Image.Image, frame: Frame, grid: Grid, box: Box, zoom: float) -> Image.Image:
    left, top, right, bottom = box
    width, height = max(round((right - left) * zoom), 1), max(round((bottom - top) * zoom), 1)
    seen = (np.subtract(frame.seen, (left, top) * 2) * zoom).tolist()
    source = np.minimum(np.divide(box, frame.size[::-1] * 2), 1) * (photo.size * 2)
    part = photo.resize((width, height), Image.Resampling.BICUBIC, tuple(source))
    return _overlay(part, Frame((height, width), tuple(seen), frame.input_size), grid, smooth=False)


def _mark(pen: ImageDraw.ImageDraw, x: float, y: float) -> None:
    pen.circle((x, y), 3.5, "white", "black")


def _fit(photo: Image.Image, frame: Frame, long_side: int) -> tuple[Image.Image, Frame]:
    height, width = (max(round(side * long_side / max(frame.size)), 1) for side in frame.size)
    return photo.resize((width, height), Image.Resampling.BICUBIC), frame.scaled(height, width)


def _overlay(photo: Image.Image, frame: Frame, grid: Grid, smooth: bool) -> Image.Image:
    """The photo is dimmed, so that its own colours are not taken for heat."""
    heat = scale_to_peak(frame.spread(grid, smooth))
    ground = np.asarray(ImageEnhance.Color(photo).enhance(0.4)) * 0.8
    opacity = np.minimum(1.5 * heat, 0.6)[..., None]
    picture = ground * (1 - opacity) + _colours()[(heat * 255).round().astype(int)] * opacity

    unseen = frame.spread(grid._replace(values=np.ones_like(grid.values)), smooth=False) == 0
    stripes = np.indices(frame.size).sum(0) % 10 < 2
    picture[unseen] = (np.asarray(photo.convert("L")) * 0.35 + np.where(stripes, 105, 150))[unseen, None]
    return Image.fromarray(picture.round().astype(np.uint8))


def _add_title(picture: Image.Image, title: str, figure: str) -> Image.Image:
    width, middle = max(picture.width, NARROWEST), picture.height + LINE // 2 + 2
    page = Image.new("RGB", (width, picture.height + LINE), "white")
    page.paste(picture, ((width - picture.width) // 2, 0))
    pen = ImageDraw.Draw(page)
    draw_text(pen, (GAP, middle), title, width - font().getlength(figure) - 3 * GAP)
    pen.text((width - GAP, middle), figure, "black", font(), "rm")
    return page


def _add_colour_bar(picture: Image.Image, frame: Frame, note: str) -> Image.Image:
    page = Image.new("RGB", (picture.width, picture.height + LINE), "white")
    page.paste(picture)
    pen, typeface, middle = ImageDraw.Draw(page), font(12), picture.height + LINE // 2
    pen.text((GAP, middle), "low", "#555555", typeface, "lm")
    page.paste(Image.fromarray(_colours()[None]).resize((64, 8)), (34, middle - 4))
    pen.text((103, middle), "high", "#555555", typeface, "lm")
    cropped = not np.allclose(frame.seen, (0, 0, *frame.size[::-1]))
    notes = "; ".join(filter(None, (note, "hatched: not seen by the model" * cropped)))
    pen.text((page.width - GAP, middle), truncate_text(notes, typeface, page.width - 145), "#555555", typeface, "rm")
    return page


@cache
def _colours() -> np.ndarray:
    """(256, 3), from cold to hot."""
    from matplotlib import colormaps

    return colormaps["turbo"](np.linspace(0.05, 0.92, 256), bytes=True)[:, :3]
