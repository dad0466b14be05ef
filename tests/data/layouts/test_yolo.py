import shutil

import numpy as np
import pytest
from object_files import CLASSES, LAYOUTS, TRUTH, contents, export, write
from PIL import Image

from swinkit._errors import SwinkitError
from swinkit.data.layouts import read_objects

SPLITS, NAMES = "train: images/train\nval: images/val\n", f"names: {CLASSES}\n"


@pytest.fixture
def root(tmp_path):
    return export(tmp_path / "pets", **LAYOUTS["yolo"])


def first_image(root, text):
    write(root / "labels/train/a.txt", text)
    return read_objects(root).annotations.objects(0)


@pytest.mark.parametrize(
    "line",
    [
        "1 0.5 0.25 0.25 0.5",
        "1.0\t.5  2.5e-1 0.25 0.5 ",
        "1 0,5 0,25 0,25 0,5",
        "1, 0.5, 0.25, 0.25, 0.5",
        "1 0.5 0.25 0.25 0.5 17",
    ],
)
def test_ways_to_write_a_box(line, root):
    objects = first_image(root, line)
    assert (objects.labels.tolist(), objects.boxes.tolist()) == ([1], [[24, 0, 40, 24]])
    assert not objects.has_mask.any()


def test_a_polygon_gives_a_box_and_a_mask(root):
    objects = first_image(root, "0 0.25 0.25 0.75 0.25 0.75 0.5 0.5 0.5 0.5 1 0.25 1")
    expected = np.zeros((48, 64))
    expected[12:24, 16:48] = expected[12:, 16:32] = 1
    assert objects.boxes.tolist() == [[16, 12, 48, 48]]
    assert np.array_equal(objects.masks()[0], expected)


def test_keypoints_are_not_a_polygon(root):
    write(root / "pets.yaml", SPLITS + NAMES + "kpt_shape: [2, 3]\n")
    assert first_image(root, "1 0.5 0.25 0.25 0.5 0.1 0.1 2 0.9 0.9 2").boxes.tolist() == [[24, 0, 40, 24]]


def test_fractions_are_of_the_upright_photo(root):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (64, 48)).save(root / "images/train/a.jpg", exif=exif)
    assert first_image(root, "0 0.5 0.5 1 1").boxes.tolist() == [[0, 0, 48, 64]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("3 0.5 0.5 0.1 0.1", "its class is 3, but .*pets.yaml names only 0 to 2"),
        ("cat 0.5 0.5 0.1 0.1", "its class is 'cat'"),
        ("0 0.5 0.5 0.1", "it is .* not a class and then"),
        ("0 32 24 10 10", "32 is not a fraction"),
        ("0 0.5 nan 0.1 0.1", "its coordinate is 'nan'"),
    ],
)
def test_a_fault_names_the_file_and_the_line(line, message, root):
    with pytest.raises(SwinkitError, match=f"a.txt, line 3: {message}"):
        first_image(root, f"0 0.5 0.5 0.1 0.1\n\n{line}")


@pytest.mark.parametrize(
    "text",
    [
        "train: C:\\work\\pets\\images\\train\nval: [/content/pets/images/val/]\n",
        "path: /content/pets\n" + SPLITS + "test: ../test/images\n",
        "",
    ],
)
def test_paths_from_another_machine(text, root):
    write(root / "pets.yaml", text + NAMES)
    assert contents(read_objects(root)) == TRUTH


def test_a_yaml_file_kept_elsewhere(root, tmp_path):
    assert contents(read_objects(write(tmp_path / "configs/a.yml", f"path: ../pets\n{SPLITS}{NAMES}"))) == TRUTH


def test_class_names_stay_text(root):
    write(root / "pets.yaml", SPLITS + "names: {2: '1', 0: no, 1: 01}\n")
    assert read_objects(root).classes == ("no", "01", "1")


def test_classes_with_no_names_go_by_number(root, caplog):
    (root / "pets.yaml").unlink()
    assert read_objects(root).classes == ("0", "1", "2")
    assert "by their numbers" in caplog.text


def test_a_val_split_that_is_the_train_split(root, caplog):
    write(root / "pets.yaml", "train: images/train\nval: images/train\n" + NAMES)
    assert contents(read_objects(root)) == {"train": TRUTH["train"]}
    assert "holds every training image" in caplog.text


def test_images_with_no_label_file_have_no_objects(root):
    (root / "labels/train/empty.txt").unlink()
    (root / "images/train/backgrounds").mkdir()
    shutil.move(root / "images/train/empty.png", root / "images/train/backgrounds")
    assert contents(read_objects(root)) == TRUTH


@pytest.mark.parametrize(
    ("text", "message"),
    [("names:\n\t0: cat", "line 2, is not valid YAML"), ("train: gone\n", "train is 'gone'"), ("names: 3", "a list")],
)
def test_a_faulty_yaml_file(text, message, root):
    with pytest.raises(SwinkitError, match=f"pets.yaml.*{message}"):
        read_objects(write(root / "pets.yaml", text))
