from pathlib import Path

import numpy as np
import pytest
from mask_files import blocks, read_masks, save, with_palette, write_masks, write_scenes
from PIL import ExifTags, Image, ImageOps

from swinkit import SwinkitError
from swinkit.data.layouts.choosing import choose_layout


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return str(root)


def pairs_in(root):
    pairs = []
    choose_layout(root).parts[0].evidence.add(pairs)
    return [
        (split, *(name and Path(name).relative_to(root).as_posix() for name in names))
        for split, *names in (pair[:3] for pair in pairs)
    ]


@pytest.mark.parametrize(
    ("split", "image", "mask"),
    [
        ("train", "images/train/a.jpg", "masks/train/a.png"),
        ("val", "images/validation/a.jpg", "annotations/validation/a.png"),
        ("val", "Images/Valid/A.JPG", "Masks/val/a.png"),
        ("train", "img_dir/train/city/a.png", "ann_dir/train/city/a.png"),
        ("train", "images/train/a.jpg", "masks/a.png"),
        ("test", "test/images/a.tif", "test/labels/a.tiff"),
        ("train", "train_images/a.jpg", "train_masks/a_mask.gif"),
        ("train", "train/a.png", "trainannot/a.png"),
        ("val", "valid/a.jpg", "valid/a_mask.png"),
        ("all", "archive/data/images/a.b.jpg", "archive/data/masks/a.b.png"),
        ("all", "images/a.jpg", "masks/a.jpg.png"),
        ("all", "images/a.jpg", "masks/a.jpg.mask.png"),
        ("all", "images/7_sat.jpg", "masks/7_mask.png"),
        ("all", "images/img_7.jpg", "masks/mask_7.png"),
        ("all", "images/caf\u00e9.jpg", "masks/cafe\u0301-GT.png"),
        ("all", "JPEGImages/a.jpg", "SegmentationClass/a.png"),
    ],
)
def test_layouts_and_names(tmp_path, split, image, mask):
    touch(tmp_path, image, mask, ".DS_Store")
    assert pairs_in(tmp_path) == [(split, image, mask)]


@pytest.mark.parametrize(
    "names",
    [
        ["mask/a.jpg", "no_mask/b.jpg"],
        ["train/mask/a.jpg", "train/face/a_mask.jpg", "val/mask/a.jpg"],
        ["images/train/a.jpg", "labels/train/a.txt"],
        ["images/a.jpg", "annotations/instances.json"],
        ["train/a.jpg", "plane/a.jpg"],
    ],
)
def test_other_data_holds_no_masks(tmp_path, names):
    touch(tmp_path, *names)
    with pytest.raises(SwinkitError, match="labels to segment"):
        read_masks(str(tmp_path))


def test_an_equal_name_comes_before_an_ending(tmp_path):
    touch(tmp_path, "images/a.jpg", "images/a_l.jpg", "masks/a_l.png")
    assert pairs_in(tmp_path) == [("all", "images/a.jpg", None), ("all", "images/a_l.jpg", "masks/a_l.png")]


@pytest.mark.parametrize(("other", "message"), [("masks/a.tif", "could be the mask of"), ("images/a.png", "or of")])
def test_a_doubtful_pair_is_refused(tmp_path, other, message):
    with pytest.raises(SwinkitError, match=message):
        pairs_in(touch(tmp_path, "images/a.jpg", "masks/a.png", other))


def test_what_is_left_over_is_named(tmp_path, caplog):
    touch(tmp_path, "images/train/a.jpg", "masks/train/a.png", "masks/train/b.png", "images/test/c.jpg")
    touch(tmp_path, "images/extra/d.jpg")
    assert len(pairs_in(tmp_path)) == 1
    assert all(word in caplog.text for word in ("b.png", "test has no folder of masks", "extra is not named"))


def test_pascal_voc(tmp_path):
    root = tmp_path / "VOCdevkit" / "VOC2012"
    for name in "abc":
        save(root / "JPEGImages" / f"{name}.jpg", Image.new("RGB", (32, 24)))
    for name in "ab":
        mask = with_palette(blocks([0, 15, 255]), [(value, 0, 9) for value in range(256)])
        save(root / "SegmentationClass" / f"{name}.png", mask)
    touch(root, "Annotations/a.xml", "ImageSets/Segmentation/trainval.txt")
    for split, text in {"train": "a\r\n\r\n", "val": "b\n", "test": "z\n"}.items():
        (root / "ImageSets/Segmentation" / f"{split}.txt").write_text(text)
    data = read_masks(str(tmp_path))
    assert {split: samples.name(0) for split, samples in data.splits.items()} == {
        "train": "JPEGImages/a.jpg",
        "val": "JPEGImages/b.jpg",
    }
    assert (len(data.classes), data.classes[15], data.skipped) == (21, "person", ())
    assert np.array_equal(data.mask(0), blocks([0, 15, -1]))
    (root / "ImageSets/Segmentation/val.txt").write_text("a\nb")
    with pytest.raises(SwinkitError, match=r"a\.jpg, which is also in the train split"):
        read_masks(str(tmp_path))
    (root / "ImageSets/Segmentation/val.txt").write_text("b\ncafé", "cp1252")
    with pytest.raises(SwinkitError, match=r"val\.txt is not UTF-8 text: it has the byte 0xe9, in .*caf"):
        read_masks(str(tmp_path))


def test_missing_damaged_and_missized_masks_are_named(tmp_path, caplog):
    write_scenes(tmp_path, (0, 1, 2), train=7)
    (tmp_path / "masks/train/0.png").unlink()
    (tmp_path / "masks/train/1.png").write_bytes(b"\x89PNG")
    save(tmp_path / "masks/train/2.png", blocks([0, 1], shape=(32, 24)))
    data = read_masks(str(tmp_path))
    assert [Path(path).name for path in data.splits["train"]] == ["3.png", "4.png", "5.png", "6.png"]
    assert [Path(error.name).name for _, error in data.skipped] == ["0.png", "1.png", "2.png"]
    assert "0.png: it has no mask" in caplog.text and "2.png: it is 24 x 32 pixels" in caplog.text
    (tmp_path / "masks/train/3.png").unlink()
    with pytest.raises(SwinkitError, match="Only 3 of the 7 images"):
        read_masks(str(tmp_path))


def test_a_mask_that_changes_after_the_scan(tmp_path):
    data = read_masks(write_masks(tmp_path, blocks([0, 1])))
    save(tmp_path / "masks/0.png", blocks([0, 2]))
    with pytest.raises(SwinkitError, match="has changed"):
        data.mask(0)


@pytest.mark.parametrize("drawn", ["upright", "as stored", "with the tag"])
def test_rotated_photos(tmp_path, drawn):
    stored, expected = blocks([0, 1, 2]), []
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        save(tmp_path / f"images/{orientation}.jpg", stored, exif=exif)
        with Image.open(save(mask := tmp_path / f"masks/{orientation}.png", stored, exif=exif)) as tagged:
            expected.append(np.array(ImageOps.exif_transpose(tagged)))
        if drawn != "with the tag":
            save(mask, stored if drawn == "as stored" else expected[-1])
    data = read_masks(str(tmp_path))
    assert all(np.array_equal(data.mask(row), upright) for row, upright in enumerate(expected))


@pytest.mark.slow
def test_camvid(real_data):
    path = str(real_data("camvid"))
    with pytest.raises(SwinkitError, match=r"masks.train.*\.png holds the value 11, .* --ignore-index 11"):
        read_masks(path)
    data = read_masks(path, 11)
    assert [len(samples) for samples in data.splits.values()] == [367, 101]
    stored = np.array(Image.open(data.masks[400])).astype(int)
    assert data.classes[10] == "bicyclist" and np.array_equal(data.mask(400), np.where(stored == 11, -1, stored))
