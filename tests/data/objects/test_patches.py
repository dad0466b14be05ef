import numpy as np
import pytest

from swinkit.data.objects import rle
from swinkit.data.objects.patches import Patch, bounds_of, encode_spans, patch_of, spans_of


@pytest.mark.parametrize("seed", range(30))
def test_the_union_of_patches_is_what_pycocotools_encodes(seed):
    draw = np.random.default_rng(seed)
    whole, spans = np.zeros(draw.integers(1, 9, 2), bool), []
    for _ in range(seed % 4):
        top, left = draw.integers(whole.shape)
        inside = draw.random(draw.integers(1, np.subtract(whole.shape, (top, left)) + 1)) < draw.choice([0.5, 1])
        whole[top : top + len(inside), left : left + inside.shape[1]] |= inside
        spans.append(spans_of(Patch(top, left, inside), len(whole)))
    mask = encode_spans(spans, whole.shape)
    assert mask == rle.encode(whole)
    top, left, inside = patch_of(mask)
    assert inside.sum() == whole.sum()
    assert np.array_equal(inside, whole[top : top + len(inside), left : left + inside.shape[1]])
    assert not whole.any() or bounds_of(mask) == rle.box_of(mask)


@pytest.mark.parametrize("side", [30_000, 100_000])
def test_a_small_object_in_a_scene_of_more_pixels_than_32_bits_count(side):
    patches = [Patch(5, left, np.eye(4, dtype=bool)) for left in (side * 2 // 3, side - 9)]
    mask = encode_spans([spans_of(patch, side) for patch in patches], (side, side))
    assert (rle.area_of(mask), rle.runs_of(mask).sum()) == (8, side * side)
    assert bounds_of(mask) == (side * 2 // 3, 5, side - 5, 9)
