import os
import pickle
import tracemalloc
import unicodedata

import pytest
from image_files import touch
from training_helpers import training_splits

from swinkit._errors import SwinkitError
from swinkit.data.collector import Collector
from swinkit.data.layouts.choosing import read_data


def listing(data):
    return {
        samples.name(index): (split, data.classes[samples.labels[index, 0]])
        for split, samples in data.splits.items()
        for index in range(len(samples))
    }


def collected(rows):
    collector = Collector("")
    for name, labels, group in rows:
        collector.add(name, labels, "all", group)
    return collector.finish("data")


def test_class_folders_without_the_clutter(tmp_path):
    clutter = [".ipynb_checkpoints/a.jpg", "__MACOSX/cat/._a.jpg", "cat/._a.jpg", "cat/Thumbs.db", "cat/@eaDir/a.jpg"]
    data = read_data(touch(tmp_path, ["cat/a.JPG", "cat/2024/b.png", "犬/c.tiff", "notes.txt", *clutter]))
    assert listing(data) == {"cat/a.JPG": ("all", "cat"), "cat/2024/b.png": ("all", "cat"), "犬/c.tiff": ("all", "犬")}
    assert pickle.loads(pickle.dumps(data.splits["all"]))[0] == str(tmp_path / "cat" / "a.JPG")


@pytest.mark.parametrize("val", ["val", "valid", "Validation"])
def test_classes_match_by_name_across_splits(tmp_path, caplog, val):
    names = ["Train/1/a.jpg", "Train/2/a.jpg", "Train/10/a.jpg", f"{val}/10/a.jpg", "test/2/a.jpg"]
    data = training_splits(read_data(touch(tmp_path, names)))
    assert data.classes == ("1", "2", "10")
    assert (data.splits["val"].labels.tolist(), data.splits["test"].labels.tolist()) == ([[2]], [[1]])
    assert "val split has no image of '1', '2'" in caplog.text


def test_spellings_of_one_class_are_merged_but_single_letters_are_not(tmp_path):
    names = ["train/café/a.jpg", f"val/{unicodedata.normalize('NFD', 'Café')}/a.jpg", "train/a/a.jpg", "val/A/a.jpg"]
    assert read_data(touch(tmp_path, names)).classes == ("A", "a", "café")


def test_a_class_called_train(tmp_path):
    assert read_data(touch(tmp_path, ["train/a.jpg", "car/a.jpg"])).classes == ("car", "train")


def test_an_archive_s_outer_folder_is_stepped_into(tmp_path):
    data = read_data(touch(tmp_path, ["pets/train/cat/a.jpg", "pets/val/dog/a.jpg"]))
    assert listing(data) == {"train/cat/a.jpg": ("train", "cat"), "val/dog/a.jpg": ("val", "dog")}


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train/train", "test/test"),
        ("train", "Test Images"),
        ("pets/pets/train", "pets/pets/test"),
    ],
)
def test_splits_as_downloads_name_them_are_not_classes(tmp_path, train, test):
    data = read_data(touch(tmp_path, [f"{split}/{name}/a.jpg" for split in (train, test) for name in "xy"]))
    assert sorted(listing(data).values()) == [("test", "x"), ("test", "y"), ("train", "x"), ("train", "y")]
    assert data.splits["test"][0] == str(tmp_path / test / "x" / "a.jpg")


def test_classes_with_a_split_s_word_in_their_names(tmp_path):
    data = read_data(touch(tmp_path, ["bullet_train/images/a.jpg", "test_tube/images/a.jpg"]))
    assert data.classes == ("bullet_train", "test_tube")


def test_what_is_left_out_is_said(tmp_path, caplog):
    names = ["train/cat/a.jpg", "train/dog/a.jpg", "train/fox/a.txt", "test/1.jpg", "extra/cat/a.jpg"]
    data = read_data(touch(tmp_path, names))
    assert (list(data.splits), data.classes) == (["train"], ("cat", "dog"))
    assert all(part in caplog.text for part in ("fox holds no images", "test: 1 of its images", "extra is not named"))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no class folders"),
        (["a.jpg"], "no class folders"),
        (["train/a.jpg", "val/a.jpg"], "no class folders"),
        (["cat/train/a.jpg", "cat/val/a.jpg", "dog/train/a.jpg"], "Splits go above classes"),
        (["train/steam/a.jpg", "car/a.jpg"], "a split or a class"),
        ([f"{split}/{name}/a.jpg" for split in ("train_a", "train_b", "test_a") for name in "xy"], "Rename those"),
        (["cat/a.jpg", "cat/b.jpg"], "one class"),
        (["train/good/a.jpg", "train/good/b.jpg", "test/good/c.jpg", "test/cracked/d.jpg"], "one class"),
        (["cat/a.jpg", "dog/a.jpg"], "too few"),
        (["val/cat/a.jpg", "test/dog/a.jpg"], "no train split"),
    ],
)
def test_layouts_that_cannot_be_trained_on(tmp_path, names, message):
    with pytest.raises(SwinkitError, match=message):
        training_splits(read_data(touch(tmp_path, names)))


def test_links_loops_and_undecodable_names(tmp_path):
    odd = os.fsdecode(b"cat/\xff.jpg")
    root = touch(tmp_path / "data", ["cat/a.jpg", odd])
    (root / "dog").symlink_to(touch(tmp_path / "elsewhere", ["b.jpg"]))
    (root / "cat" / "up").symlink_to(root)
    (root / "cat" / "knot").symlink_to("knot")
    os.mkfifo(root / "cat" / "pipe.jpg")
    assert set(listing(read_data(root))) == {"cat/a.jpg", odd, "dog/b.jpg"}


def test_a_listing_keeps_no_object_for_each_image():
    tracemalloc.start()
    data = collected((f"{index % 10}/{index:08}.jpg", [str(index % 10)], "") for index in range(10_000))
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept / len(data.splits["all"]) < 60  # bytes; the path alone, as a str, would take more


@pytest.mark.slow
def test_real_folders(real_data):
    data = read_data(real_data("ants-bees"))
    assert (data.classes, len(data.splits["train"]), len(data.splits["val"])) == (("ants", "bees"), 245, 153)
