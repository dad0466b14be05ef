"""A detector run over an image of any size, a row of tiles at a time."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np
from torch import Tensor

from swinkit._progress import with_progress
from swinkit.data.readers.base import Size
from swinkit.data.scenes import Scene
from swinkit.tasks.detect.merging import Merged, Pieces, merge, without_slivers
from swinkit.tasks.scale import tile_spans

_MANY_TILES = 100  # an image with more gets a progress bar of its own

# Takes tiles of one size, (C, H, W), and gives what each holds, in its own pixels.
FindPieces = Callable[[Sequence[Tensor]], list[Pieces]]


def detect_in_tiles(
    find: FindPieces, scene: Scene, size: Size, tile: Size, min_score: float, batch_size: int
) -> Iterator[Merged]:
    """The objects of the scene once it is resized to `size`, in those pixels. Memory holds about a row of tiles."""
    waiting: list[Pieces] = []
    for next_top, row in rows_of_pieces(find, scene, size, tile, batch_size):
        if waiting := waiting + [without_slivers(pieces, own) for pieces, own in row]:
            objects, left_over = merge(Pieces.joined(*waiting), min_score, next_top)
            waiting = [left_over]
            yield from objects


def rows_of_pieces(
    find: FindPieces, scene: Scene, size: Size, tile: Size, batch_size: int
) -> Iterator[tuple[float, list[tuple[Pieces, np.ndarray]]]]:
    """For each row of tiles: where the next row starts; and each tile's pieces, with the part that only it sees."""
    down, across = (tile_spans(length, side) for length, side in zip(size, tile, strict=True))
    (row_views, row_owns), (column_views, column_owns) = _bounds(down), _bounds(across)
    is_slow = len(down) * len(across) > _MANY_TILES
    for row, rows in enumerate(with_progress(down, len(down), "This scene") if is_slow else down):
        found = []
        tiles = ((column, each) for column, each in enumerate(scene.tiles(size, rows, across)) if each is not None)
        while batch := dict(islice(tiles, batch_size)):
            for column, pieces in zip(batch, find(list(batch.values())), strict=True):
                corner = np.tile((across[column].start, rows.start), 2)
                view, own = _xyxy(column_views[column], row_views[row]), _xyxy(column_owns[column], row_owns[row])
                views = np.broadcast_to(view, pieces.boxes.shape)
                found.append((pieces._replace(boxes=pieces.boxes + corner, views=views), own))
        yield row_owns[row, 1], found


def _bounds(spans: list[slice]) -> tuple[np.ndarray, np.ndarray]:
    """Each tile's two ends, and where its two neighbours end. Both are infinite at the image's own edges."""
    starts, stops = [span.start for span in spans[1:]], [span.stop for span in spans[:-1]]
    return np.c_[[-np.inf, *starts], [*stops, np.inf]], np.c_[[-np.inf, *stops], [*starts, np.inf]]


def _xyxy(across: np.ndarray, down: np.ndarray) -> np.ndarray:
    return np.array([across[0], down[0], across[1], down[1]])
