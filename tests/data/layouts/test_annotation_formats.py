import os
import pickle
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from object_files import (
    CLASSES,
    LAYOUTS,
    TRUTH,
    coco_document,
    contents,
    cvat_text,
    export,
    labelme_document,
    labelstudio_tasks,
    read_objects,
    stem,
    write,
    write_image,
)
from PIL import Image, ImageOps

from swinkit._errors import SwinkitError
from swinkit.data.images import UnreadableImage
from swinkit.data.layouts.choosing import choose_layout
from swinkit.data.objects.loading import load_example
from swinkit.data.preprocess import ImageLoader
from swinkit.data.scenes import TensorImage
from swinkit.models import Preprocessing
from swinkit.tasks.detect.examples import AnnotatedImages

EDGES = "xmin", "ymin", "xmax", "ymax"
UNSPLIT = {"all": TRUTH["train"] | TRUTH["val"]}


@pytest.mark.parametrize("wrapper", ["", "data/pets.v1"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_loads_to_the_same_boxes(name, wrapper, tmp_path, caplog):
    export(tmp_path / wrapper, **LAYOUTS[name])
    assert choose_layout(tmp_path).task == "detect"
    dataset = read_objects(tmp_path)
    assert contents(dataset) == (UNSPLIT if LAYOUTS[name].get("names") == ("default",) else TRUTH)
    assert dataset.classes == tuple(CLASSES)
    assert name.split(",")[0] in dataset.format.lower()
    assert not caplog.text


@pytest.mark.parametrize("name", LAYOUTS)
def test_files_saved_on_windows(name, tmp_path, monkeypatch):
    expected = contents(read_objects(export(tmp_path, **LAYOUTS[name])))
    for file in tmp_path.rglob("*"):
        if file.is_file() and file.suffix not in (".jpg", ".png"):
            file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b" \r\n\r\n"))
    monkeypatch.chdir(tmp_path)
    assert contents(read_objects(".")) == expected


@pytest.mark.parametrize(("name", "file"), [("coco, Label Studio", "result.json"), ("yolo, Roboflow", "data.yaml")])
def test_json_and_yaml_may_be_utf16(name, file, tmp_path):
    path = export(tmp_path, **LAYOUTS[name]) / file
    expected = contents(read_objects(tmp_path))
    path.write_bytes(path.read_text().encode("utf-16"))
    assert contents(read_objects(tmp_path)) == expected


@pytest.mark.parametrize(
    ("name", "file", "encoding", "problem"),
    [
        ("coco, Label Studio", "result.json", "cp1252", "valid JSON.*byte 0xe9"),
        ("yolo, Roboflow", "data.yaml", "cp1252", "valid YAML: .*00e9"),
        ("voc", "VOCdevkit/VOC2007/ImageSets/Main/train.txt", "cp1252", "UTF-8 text: it has the byte 0xe9"),
        ("voc", "VOCdevkit/VOC2007/ImageSets/Main/train.txt", "utf-16", "UTF-8 text: it has the byte 0xff"),
    ],
)
def test_text_in_another_encoding_is_refused_by_name(name, file, encoding, problem, tmp_path):
    path = export(tmp_path, **LAYOUTS[name]) / file
    path.write_bytes((path.read_text() + "é").encode(encoding))
    with pytest.raises(SwinkitError, match=f"{file}(: it)? is not {problem}"):
        read_objects(tmp_path)


@pytest.mark.parametrize(
    ("name", "file", "expected"),
    [
        ("coco", "annotations/instances_val2017.json", {"all": TRUTH["val"]}),
        ("coco, Roboflow", "valid/_annotations.coco.json", {"all": TRUTH["val"]}),
        ("coco, Label Studio", "result.json", UNSPLIT),
        ("yolo, Roboflow", "data.yaml", TRUTH),
    ],
)
def test_the_path_of_one_file(name, file, expected, tmp_path, monkeypatch):
    path = export(tmp_path, **LAYOUTS[name]) / file
    assert contents(read_objects(path)) == expected
    monkeypatch.chdir(path.parent)
    assert contents(read_objects(path.name)) == expected


@pytest.mark.parametrize("name", ["coco, Label Studio", "voc, Label Studio", "yolo, Label Studio", "cvat, task"])
def test_images_kept_elsewhere(name, tmp_path):
    export(tmp_path / "data", **LAYOUTS[name])
    (tmp_path / "data/images").rename(tmp_path / "photos")
    with pytest.raises(SwinkitError, match="--images DIR"):
        read_objects(tmp_path / "data")
    assert contents(read_objects(tmp_path / "data", images=tmp_path / "photos")) == UNSPLIT


def test_class_folders_hold_no_objects(tmp_path):
    for folder in "train/cat", "train/train", "val/labels":
        write_image(tmp_path / folder / "a.jpg", (8, 8))
    write(tmp_path / "classes.txt", "cat\n")
    write(tmp_path / "bounding_boxes.txt", "1 60.0 27.0 325.0 304.0\n")
    write(tmp_path / "data.yaml", "train: train\nnames: [cat]\n")
    write(tmp_path / "train.json", {"images": [], "annotations": [{"image_id": 1, "category_id": 1}], "categories": []})
    assert choose_layout(tmp_path).task == "classify"
    with pytest.raises(SwinkitError, match="holds no labels to detect"):
        read_objects(tmp_path)


def test_a_missing_image_is_not_replaced_by_its_namesake_in_another_split(tmp_path, caplog):
    export(tmp_path, **LAYOUTS["coco, Roboflow"])
    shutil.move(tmp_path / "train/a.jpg", tmp_path / "valid/a.jpg")
    assert "valid" not in read_objects(tmp_path).splits["train"].name(0)
    assert "_annotations.coco.json, image id 0" in caplog.text


def test_images_of_one_name_are_told_apart_by_their_folders(tmp_path):
    for folder in "north", "south":
        write_image(tmp_path / "images" / folder / "a.jpg", (64, 48))
    images = {f"D:\\shots\\{folder}\\A.JPG": TRUTH["train"]["a.jpg"] for folder in ("south", "north")}
    samples = read_objects(write(tmp_path / "all.json", coco_document(images))).splits["all"]
    assert [samples.name(0), samples.name(1)] == ["images/south/a.jpg", "images/north/a.jpg"]
    write(tmp_path / "all.json", coco_document({"a.jpg": TRUTH["train"]["a.jpg"]}))
    with pytest.raises(SwinkitError, match=r"image id 0: 'a.jpg' could be images/north/a.jpg or images/south/a.jpg"):
        read_objects(tmp_path)


def rotated_photo(folder, orientation, annotated_size, suffix):
    """Stored as 60 x 40, with a white patch from (10, 4) to (30, 12)."""
    pixels = np.zeros((40, 60, 3), np.uint8)
    pixels[4:12, 10:30] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(folder / f"a.{suffix}", exif=exif)
    write(folder / "all.json", coco_document({f"a.{suffix}": (annotated_size, [("cat", 10, 4, 30, 12)])}))
    dataset = read_objects(folder)
    return load_example(dataset.annotations, dataset.splits["all"], 0, ImageLoader(Preprocessing()))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_the_annotated_size_decides_against_exif(orientation, suffix, tmp_path, caplog):
    image, _ = rotated_photo(tmp_path, orientation, (40, 60), suffix)
    assert image.shape == (3, 60, 40)
    assert not caplog.text
    image, objects = rotated_photo(tmp_path, orientation, (60, 40), suffix)
    rows, columns = np.nonzero(image[0].numpy() > 128)
    assert objects.boxes.tolist() == [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]
    assert f"read without the rotation: {tmp_path}/a.{suffix}" in caplog.text


@pytest.mark.parametrize(("orientation", "size"), [(3, (60, 40)), (2, (60, 40)), (6, (40, 40))])
@pytest.mark.parametrize("other_size", [(60, 40), (40, 60)])
def test_photos_whose_size_tells_nothing_follow_the_others(orientation, size, other_size, tmp_path):
    exif = Image.Exif()
    for name, exif[0x0112], stored in ("a.png", orientation, size), ("b.png", 6, (60, 40)):
        write_image(tmp_path / name, stored, exif=exif)
    objects = [("cat", 10, 4, 30, 12)]
    write(tmp_path / "all.json", coco_document({"a.png": (size, objects), "b.png": (other_size, objects)}))
    dataset = read_objects(tmp_path)
    image, _ = load_example(dataset.annotations, dataset.splits["all"], 0, ImageLoader(Preprocessing()))
    with Image.open(tmp_path / "a.png") as stored:
        expected = stored if other_size == (60, 40) else ImageOps.exif_transpose(stored)
        assert np.array_equal(image.permute(1, 2, 0), expected)
    with AnnotatedImages(dataset.splits["all"], dataset.annotations, ImageLoader(Preprocessing())).open(0) as scored:
        assert isinstance(scored, TensorImage) == (other_size == (60, 40))  # which holds what `load_example` gave


def test_a_folder_that_cannot_be_opened_is_named(tmp_path, monkeypatch, caplog):
    def scandir(folder, real=os.scandir):
        if str(folder).endswith("more"):
            raise PermissionError(13, "Permission denied")
        return real(folder)

    export(tmp_path, **LAYOUTS["coco, Roboflow"])
    (tmp_path / "train/more").mkdir()
    monkeypatch.setattr(os, "scandir", scandir)
    assert contents(read_objects(tmp_path)) == TRUTH
    assert f"cannot be opened are left out: {tmp_path}/train/more" in caplog.text


@pytest.mark.parametrize("size", [(120, 80), (40, 60)])
def test_another_size_is_refused(size, tmp_path, caplog):
    with pytest.raises(UnreadableImage, match=f"is 60 x 40 pixels, but was annotated at {size[0]} x {size[1]}"):
        rotated_photo(tmp_path, 1, size, "jpg")
    assert "all.json, image id 0" in caplog.text


@pytest.mark.slow
def test_real_data(real_data):
    cells, people = read_objects(real_data("bccd")), read_objects(real_data("penn-fudan"))
    assert {split: len(samples) for split, samples in cells.splits.items()} == {"train": 205, "val": 87}
    assert (cells.classes, cells.dropped) == (("Platelets", "RBC", "WBC"), 2)
    assert {split: len(samples) for split, samples in people.splits.items()} == {"train": 120, "val": 50}
    objects = pickle.loads(pickle.dumps(people.annotations)).objects(7)
    assert objects.masks().sum((1, 2)).tolist() == objects.areas.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["labelme", "cvat", "studio", "table"])
def test_bccd_rewritten_for_each_tool(format, real_data, tmp_path):
    """The source is parsed here, so the boxes with no area are written too."""
    source, splits = real_data("bccd"), {}
    for split in "train", "val":
        for name in next(source.rglob(f"{split}.txt")).read_text().split():
            document = ElementTree.parse(next(source.rglob(f"{name}.xml")))
            objects = [
                (each.findtext("name"), *(int(each.findtext(f"bndbox/{edge}")) for edge in EDGES))
                for each in document.iter("object")
            ]
            splits.setdefault(split, {})[f"{name}.jpg"] = (640, 480), objects
            (tmp_path / split).mkdir(exist_ok=True)
            shutil.copy(next(source.rglob(f"{name}.jpg")), tmp_path / split)
    for split, images in splits.items():
        for name, image in images.items() if format == "labelme" else ():
            write(tmp_path / split / f"{stem(name)}.json", labelme_document(name, *image))
        if format == "studio":
            write(tmp_path / f"{split}.json", labelstudio_tasks(images, "/data/upload/1/0c9f31ab-"))
        if format == "table":
            rows = [",".join(map(str, (name, *each))) for name, (_, objects) in images.items() for each in objects]
            write(tmp_path / f"{split}.csv", "\n".join(["filename,cell_type," + ",".join(EDGES), *rows]))
    if format == "cvat":
        write(tmp_path / "annotations.xml", cvat_text(splits))
    original, rewritten = read_objects(source, None), read_objects(tmp_path, None)
    assert (rewritten.classes, rewritten.dropped) == (original.classes, original.dropped)
    assert contents(rewritten) == contents(original)
