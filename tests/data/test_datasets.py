import os
import pickle
import tracemalloc
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_files import touch

from swinkit._errors import SwinkitError, UsageError
from swinkit.data.collector import Collector
from swinkit.data.layouts.choosing import read_data
from swinkit.data.splits import training_splits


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


def test_validation_comes_from_train_and_never_from_test(tmp_path):
    names = [f"{split}/{label}/{index}.jpg" for split in ("train", "test") for label in "ab" for index in range(5)]
    data = training_splits(read_data(touch(tmp_path, names)))
    assert {split: len(samples) for split, samples in data.splits.items()} == {"train": 8, "val": 2, "test": 10}
    assert all("/train/" in path for path in data.splits["val"])
    with pytest.raises(UsageError, match="val_fraction"):
        training_splits(data, val_fraction=1)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=5), st.floats(0.05, 0.9), st.integers(0, 99))
def test_each_class_gives_its_share(sizes, fraction, seed):
    sizes = [2, *sizes]
    rows = [(f"{label}/{index}", [str(label)], "") for label, size in enumerate(sizes) for index in range(size)]
    splits = training_splits(collected(rows), val_fraction=fraction, seed=seed).splits
    assert sorted([*splits["train"], *splits["val"]]) == sorted(row[0] for row in rows)
    for size, held in zip(sizes, splits["val"].counts(len(sizes)), strict=True):
        assert abs(held - min(max(fraction * size, 1), size - 1)) <= 0.5 + 1e-9


@pytest.mark.parametrize(("images", "classes", "held"), [(12_000, 2, 2400), (25_000, 2, 2500), (40_000, 200, 4800)])
def test_large_data_holds_out_less_than_a_fifth(images, classes, held):
    rows = [(f"{index}.jpg", [str(index % classes)], "") for index in range(images)]
    assert len(training_splits(collected(rows)).splits["val"]) == held


def test_the_seed_decides_the_split_and_the_row_order_does_not():
    rows = [(f"{index}.jpg", ["ab"[index % 2]], "") for index in range(60)]
    held = [
        set(training_splits(collected(r), seed=s).splits["val"]) for r, s in ((rows, 0), (rows[::-1], 0), (rows, 1))
    ]
    assert held[0] == held[1] != held[2]


@pytest.mark.parametrize("seed", range(5))
def test_groups_stay_whole_and_rare_labels_reach_both_sides(seed):
    rng = np.random.default_rng(seed)
    rows = [
        (str(index), [label for label in "abc" if rng.random() < 0.4], f"p{rng.integers(120)}") for index in range(600)
    ]
    rows += [("600", ["rare", "a"], "p0"), ("601", ["rare"], "p1")]
    splits = training_splits(collected(rows), seed=seed).splits
    train, val = ({rows[int(name)][2] for name in splits[split]} for split in ("train", "val"))
    assert not train & val
    shares = splits["val"].counts(4) / (splits["val"].counts(4) + splits["train"].counts(4))
    assert shares == pytest.approx([0.2, 0.2, 0.2, 0.5], abs=0.06)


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
