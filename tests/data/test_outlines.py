import numpy as np
import pytest
import shapely

from swinkit.data.objects import brush, rle
from swinkit.data.objects.outlines import outline_of, single_ring


def random_masks():
    rng = np.random.default_rng(0)
    return [rng.random(rng.integers(1, 14, 2)) < rng.choice([0, 0.1, 0.5, 0.9, 1]) for _ in range(60)]


def drawn(ring, size):
    return rle.decode(rle.unpack(rle.pack_polygons([ring]), size)).astype(bool)


def test_an_outline_holds_exactly_the_masks_pixels():
    for mask in random_masks():
        outline, (rows, columns) = outline_of(rle.encode(mask)), np.indices(mask.shape)
        assert outline.is_valid and outline.area == mask.sum()
        assert np.array_equal(shapely.contains_xy(outline, columns + 0.5, rows + 0.5), mask)


def test_one_ring_keeps_the_holes_and_parts_of_a_small_mask():
    for mask in filter(np.any, random_masks()):
        assert np.array_equal(drawn(single_ring(outline_of(rle.encode(mask))), mask.shape), mask)


def test_a_large_outline_is_smoothed_to_few_corners():
    rows, columns = np.indices((200, 300))
    mask = np.hypot(rows - 100, columns - 150) < 80
    ring = single_ring(outline_of(rle.encode(mask)))
    assert len(ring) < 60
    assert (drawn(ring, mask.shape) != mask).sum() < 0.02 * mask.sum()


def test_brush_masks_round_trip():
    for mask in [*random_masks(), np.ones((200, 300), bool)]:
        assert np.array_equal(brush.decode(brush.encode(mask), mask.shape), mask)


@pytest.mark.parametrize("data", [None, [300], [0, 0], brush.encode(np.eye(3)), brush.encode(np.eye(4))[:-3]])
def test_a_faulty_brush_mask(data):
    with pytest.raises(ValueError, match="its rle is"):
        brush.decode(data, (4, 4))
