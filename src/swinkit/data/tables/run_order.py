"""Whether run lengths go down the columns or along the rows. Competitions use both, and no table says which."""

from collections.abc import Iterable

import numpy as np

from swinkit.data.tables.runs import decode

ORDERS = ("columns", "rows")
_MARGIN = 1.15  # by which one order must be better


def likelier_order(examples: Iterable[tuple[np.ndarray, np.ndarray]]) -> tuple[str, str] | None:
    """The order and the reason for it, from (H, W, bands) images and their masks' runs. None if nothing tells.

    The wrong order shreds a shape into stripes, which have long outlines. On a square image it only mirrors the shape,
    whose outline then misses the edges in the picture.
    """
    outlines, edges, differ = np.zeros(2), np.zeros(2), False
    for image, runs in examples:
        masks = [decode(runs.tolist(), image.shape[:2], order) for order in ORDERS]
        differ |= not np.array_equal(masks[0], masks[1])
        for at, mask in enumerate(masks):
            for pixels, inside in (image, mask), (image.swapaxes(0, 1), mask.T):
                is_outline = inside[1:] != inside[:-1]
                outlines[at] += is_outline.sum()
                edges[at] += _steps(pixels)[is_outline].sum()
    if not differ:
        return ORDERS[0], "the other order gives the same masks"
    if outlines.max() > _MARGIN * outlines.min():
        return ORDERS[int(outlines.argmin())], "that gives the more coherent shapes"
    contrast = edges / outlines.clip(min=1)
    if contrast.max() > _MARGIN * contrast.min():
        return ORDERS[int(contrast.argmax())], "the shapes then follow the edges in the images"
    return None


def _steps(image: np.ndarray) -> np.ndarray:
    """The change between each row and the next, averaged over a few rows, since outlines are drawn loosely."""
    padded = np.pad(image, ((2, 2), (0, 0), (0, 0)), mode="edge")
    sums = padded[:-2] + padded[1:-1] + padded[2:]
    return np.abs(sums[3:] - sums[:-3]).sum(2)
