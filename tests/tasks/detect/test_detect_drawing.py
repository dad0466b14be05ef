import numpy as np
import pytest
from PIL import Image

from swinkit.data.objects import rle
from swinkit.tasks.detect.drawing import draw_objects
from swinkit.tasks.drawing import colour_of


def bounds(marked):
    return list(Image.fromarray(marked).getbbox())


@pytest.mark.parametrize(
    ("picture", "options", "scale"),
    [((800, 400), {}, 1), ((800, 400), {"longest": 200}, 0.25), ((400, 200), {"size": (400, 800)}, 0.5)],
)
def test_a_box_and_its_mask_land_on_their_pixels(picture, options, scale):
    mask = np.zeros((400, 800), np.uint8)
    mask[120:200, 240:600] = 1
    black = Image.new("RGB", picture)
    plain = np.asarray(draw_objects(black, [[200, 80, 720, 320]], [3], [""], **options))
    masked = np.asarray(draw_objects(black, [[200, 80, 720, 320]], [3], [""], [rle.encode(mask)], **options))
    assert bounds((plain == colour_of(3)).all(2)) == [edge * scale for edge in (200, 80, 720, 320)]
    assert bounds((plain != masked).any(2)) == [edge * scale for edge in (240, 120, 600, 200)]
    assert not black.getbbox()


def test_tags_stay_inside_and_do_not_hide_each_other():
    boxes = [[300, 100, 400, 300], [302, 101, 400, 300]]
    alone = np.asarray(draw_objects(Image.new("RGB", (400, 300)), boxes, [0, 1], ["first", ""]))
    both = np.asarray(draw_objects(Image.new("RGB", (400, 300)), boxes, [0, 1], ["first", "second\n" * 99]))
    assert (alone != both).any()
    assert np.array_equal(alone[:100, :], both[:100, :])


def test_tiny_pictures_with_no_boxes_or_zero_area_boxes_can_be_drawn():
    empty = rle.encode(np.zeros((1, 900), np.uint8))
    assert draw_objects(Image.new("L", (20, 10)), np.zeros((0, 4)), [], []).size == (400, 200)
    assert draw_objects(Image.new("L", (900, 1)), [[5, 0, 5, 0]], [99], ["a"], [empty], longest=300).size == (300, 1)


def grid(step, side, count):
    return [[x, y, x + side, y + side] for x in range(100, 700, step)[:count] for y in range(100, 700, step)[:count]]


def test_a_crowd_gets_no_tags_and_a_legend():
    boxes, black = grid(20, 8, 30), Image.new("RGB", (800, 800))
    bare = np.asarray(draw_objects(black, boxes, [1] * 900, [""] * 900))
    page = np.asarray(draw_objects(black, boxes, [1] * 900, ["car 90%"] * 900, names=["bus", "car"]))
    assert np.array_equal(page[:800], bare) and (page[800:] == colour_of(1)).all(2).any()
    assert not bare[102:106, 102:106].any()  # the outline leaves the object in view


def test_in_a_small_cluster_no_tag_hides_an_object():
    boxes, black = grid(14, 12, 4), Image.new("RGB", (800, 800))
    bare, tagged = (np.asarray(draw_objects(black, boxes, [0] * 16, [text] * 16)) for text in ("", "car 90%"))
    changed = (bare != tagged).any(2)
    assert changed.any() and max(changed[top:bottom, left:right].mean() for left, top, right, bottom in boxes) <= 0.25
