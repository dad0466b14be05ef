import re
import shutil

import numpy as np
import pytest
from object_files import CLASSES, LAYOUTS, TRUTH, contents, export, read_objects, write
from PIL import Image

from swinkit._errors import SwinkitError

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
def test_an_odd_line_is_left_out_and_many_are_refused(line, message, root, caplog):
    assert len(first_image(root, f"0 0.5 0.5 0.1 0.1\n\n{line}")) == 1
    assert re.search(f"a.txt, line 3: {message}", caplog.text)
    with pytest.raises(SwinkitError, match=f"a.txt, line 3: {message}"):
        first_image(root, "0 0.5 0.5 0.1 0.1\n\n" + f"{line}\n" * 4)


def test_classes_counted_from_one_are_refused(root):
    write(root / "labels/val/c.txt", "1 0.5 0.5 0.1 0.1")
    with pytest.raises(SwinkitError, match="use classes 1 to 3"):
        first_image(root, "".join(f"{3 if i < 2 else 1} 0.5 0.5 0.1 0.{i + 1}\n" for i in range(9)))


@pytest.mark.parametrize("points", ["0.4 0.4 2 0.6 0.3 1", "0.4 0.4 1.000000", "0 0 0 0.4 0.4 2.0 0.5 0.4 2"])
def test_keypoints_are_known_without_kpt_shape(points, root):
    objects = first_image(root, f"1 0.5 0.25 0.25 0.5 {points}")
    assert (objects.boxes.tolist(), objects.has_mask.tolist()) == ([[24, 0, 40, 24]], [False])


def test_a_polygon_along_the_edge_is_not_keypoints(root):
    assert first_image(root, "0 0 0 0.5 0.2 1 0 1 1 0 1").has_mask.all()


@pytest.mark.parametrize("layout", ["yolo, Label Studio", "yolo, one folder"])
@pytest.mark.parametrize("name", ["test", "train", "labels", "README"])
def test_an_image_named_like_a_list_keeps_its_labels(name, layout, tmp_path):
    for file in list(export(tmp_path, **LAYOUTS[layout]).rglob("a.*")):
        file.rename(file.with_stem(name))
    images = contents(read_objects(tmp_path))["all"]
    assert images[f"{name}.jpg"] == TRUTH["train"]["a.jpg"] and len(images) == 4


@pytest.mark.parametrize(("name", "text"), [("classes.txt", "# my classes\na\n#\n#2\n"), ("obj.NAMES", "a\n#\n#2")])
def test_files_of_names(name, text, root):
    (root / "pets.yaml").unlink()
    write(root / name, text)
    assert read_objects(root).classes == ("a", "#", "#2")


def test_a_yaml_file_that_lists_images(root):
    write(root / "pets.yaml", f"train: {[f'images/train/{name}' for name in TRUTH['train']]}\nval: images/val\n{NAMES}")
    assert contents(read_objects(root)) == TRUTH


def test_an_unreadable_label_file_leaves_its_image_out(root, caplog):
    (root / "labels/train/a.txt").unlink()
    (root / "labels/train/a.txt").symlink_to("a.txt")
    assert list(contents(read_objects(root))["train"]) == ["b café.v2.jpg", "empty.png"]
    assert "a.txt: Too many levels" in caplog.text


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
