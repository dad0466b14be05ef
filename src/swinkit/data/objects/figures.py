"""The shapes that labelling tools draw, each as a box and perhaps a packed mask. A faulty one raises ValueError."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from swinkit.data.objects import rle
from swinkit.data.objects.values import short_repr
from swinkit.data.readers.base import Size

Box: TypeAlias = tuple[float, float, float, float]  # left, top, right, bottom

_ELLIPSE_ANGLES = np.linspace(0, 2 * np.pi, 64, endpoint=False)


class Figure(NamedTuple):
    box: Box
    mask: bytes = b""


class Drawn(NamedTuple):
    """A figure on an image. Masks of one class in one group are the parts of one object."""

    name: Any  # of its class
    figure: Figure
    where: str
    group: Hashable = None
    crowd: bool = False
    difficult: bool = False


def parse_points(points: Any, count: int | None = None) -> np.ndarray:
    """(N, 2), from pairs of x and y."""
    try:
        corners = np.array(points, float)
    except (TypeError, ValueError, OverflowError):
        corners = np.empty(0)
    if corners.ndim != 2 or corners.shape[1] != 2 or not np.abs(corners).max() < 1e9:
        raise ValueError(f"its points are {short_repr(points)}, not pairs of x and y")
    if count and len(corners) != count:
        raise ValueError(f"it has {len(corners)} points, not {count}")
    return corners


def box_around(corners: np.ndarray) -> Box:
    (left, top), (right, bottom) = corners.min(0).tolist(), corners.max(0).tolist()
    return left, top, right, bottom


def enclosing_box(left: float, top: float, width: float, height: float, degrees: float = 0.0) -> Box:
    """The axis-aligned box around a box that may be rotated about its centre, as CVAT allows."""
    if degrees:
        cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
        across, down = abs(width) * cos + abs(height) * sin, abs(width) * sin + abs(height) * cos
        left, top, width, height = left + (width - across) / 2, top + (height - down) / 2, across, down
    return left, top, left + width, top + height


def rotated(offsets: np.ndarray, degrees: float) -> np.ndarray:
    """Clockwise on the screen."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return offsets @ np.array([[cos, sin], [-sin, cos]])


def polygon(corners: np.ndarray) -> Figure:
    if len(corners) < 3:
        raise ValueError("its polygon has fewer than 3 corners")
    return Figure(box_around(corners), rle.pack_polygons([corners]))


def ellipse(x: float, y: float, x_radius: float, y_radius: float, degrees: float = 0.0) -> Figure:
    offsets = np.c_[x_radius * np.cos(_ELLIPSE_ANGLES), y_radius * np.sin(_ELLIPSE_ANGLES)]
    return polygon(np.array([x, y]) + rotated(offsets, degrees))


def bitmap(pixels: np.ndarray, left: int, top: int, size: Size) -> Figure:
    """Pixels whose corner lies at (left, top) in an image of this size."""
    height, width = size
    inside = pixels[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)]
    if not inside.any():
        return Figure((0, 0, 0, 0))
    left, top = max(left, 0), max(top, 0)
    # Runs go down the columns, so only the columns that it touches need to be drawn.
    runs = rle.runs_of(rle.encode(np.pad(inside, ((top, height - top - len(inside)), (0, 0))))).tolist()
    runs += [0] * (len(runs) % 2 == 0)
    runs[0] += left * height
    runs[-1] += (width - left - inside.shape[1]) * height
    mask = rle.pack_runs(runs if runs[-1] else runs[:-1], size)
    return Figure(rle.box_of(rle.unpack(mask, size)), mask)


def join_groups(shapes: Sequence[Drawn], size: Size) -> list[Drawn]:
    """With the masks of each group as one. A box in such a group only repeats the object, and is left out."""
    parts: dict[Hashable, list[Drawn]] = {}
    for shape in shapes:
        if shape.group is not None and shape.figure.mask:
            parts.setdefault((shape.name, shape.group), []).append(shape)
    joined = []
    for shape in shapes:
        if (group := parts.get((shape.name, shape.group))) is None:
            joined.append(shape)
        elif shape is group[0]:
            box = box_around(np.reshape([part.figure.box for part in group], (-1, 2)))
            joined.append(shape._replace(figure=Figure(box, rle.join([part.figure.mask for part in group], size))))
    return joined


def filled(figure: Figure) -> bytes:
    """Its mask, or else that of its box."""
    left, top, right, bottom = figure.box
    return figure.mask or rle.pack_polygons([[left, top, right, top, right, bottom, left, bottom]])
