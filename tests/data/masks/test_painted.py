import pickle

import numpy as np
import pytest
from object_files import LAYOUTS, export, labelme_document, read_objects, write, write_image
from PIL import Image

from swinkit._errors import SwinkitError
from swinkit.data.masks.coding import IGNORED


def shape(label, left, top, right, bottom, type="polygon"):
    points = [[left, top], [right, top], [right, bottom], [left, bottom]]
    return {"label": label, "shape_type": type, "points": points}


def painted(root, *shapes, **options):
    write_image(root / "a.jpg", (30, 20), **options)
    write(root / "a.json", labelme_document("a.jpg", (30, 20), []) | {"shapes": list(shapes)})
    return read_objects(root, "segment")


def test_later_shapes_cover_earlier_ones_but_never_hide_them(tmp_path):
    shapes = shape("cat", 0, 0, 10, 10), shape("dog", 22, 12, 24, 14), shape("cat", 20, 10, 30, 20)
    dataset = painted(tmp_path, *shapes, shape("dog", 5, 5, 15, 15))
    expected = np.zeros((20, 30), np.int16)
    expected[:10, :10] = expected[10:, 20:] = 1
    expected[5:15, 5:15] = expected[12:14, 22:24] = 2
    assert dataset.classes == ("background", "cat", "dog")
    assert np.array_equal(pickle.loads(pickle.dumps(dataset)).mask(0), expected)
    assert dataset.pixels(dataset.splits["all"]).tolist() == np.bincount(expected.ravel()).tolist()


def test_boxes_and_labelmes_special_regions(tmp_path):
    dataset = painted(
        tmp_path,
        shape("cat", 0, 0, 10, 10),
        shape("cat", 8, 8, 14, 14, "rectangle"),
        shape("sign", 20, 0, 25, 5, "rectangle"),
        shape("_background_", 2, 2, 4, 4),
        shape("__ignore__", 0, 18, 30, 20),
    )
    expected = np.zeros((20, 30), np.int16)
    expected[8:14, 8:14] = expected[18:] = IGNORED
    expected[:10, :10], expected[:5, 20:25], expected[2:4, 2:4] = 1, 2, 0
    assert dataset.classes == ("background", "cat", "sign")
    assert np.array_equal(dataset.mask(0), expected)
    assert read_objects(tmp_path).classes == ("cat", "sign")


def test_a_photo_outlined_before_its_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    dataset = painted(tmp_path, shape("cat", 0, 0, 10, 5), exif=exif)
    stored = np.zeros((20, 30))
    stored[:5, :10] = 1
    assert np.array_equal(dataset.mask(0), np.rot90(stored, -1))
    assert dataset.sizes.tolist() == [[30, 20]]


def test_boxes_alone_are_refused(tmp_path):
    with pytest.raises(SwinkitError, match="a segmenter needs polygons"):
        read_objects(export(tmp_path, **LAYOUTS["labelme"]), "segment")
