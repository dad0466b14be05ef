import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_files import touch
from training_helpers import training_splits

from swinkit._errors import UsageError
from swinkit.data.collector import Collector
from swinkit.data.layouts.choosing import read_data
from swinkit.data.splits.holdout import deal_folds


def collected(rows):
    collector = Collector("")
    for name, labels, group in rows:
        collector.add(name, labels, "all", group)
    return collector.finish("data")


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


@given(st.lists(st.integers(1, 40), min_size=2, max_size=5), st.integers(2, 6), st.integers(0, 99))
def test_folds_share_out_each_class_and_the_whole_evenly(sizes, folds, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    fold_of = deal_folds(labels[:, None].copy(), np.arange(len(labels)), folds, seed)
    for members in *(labels == label for label in range(len(sizes))), slice(None):
        assert np.ptp(np.bincount(fold_of[members], minlength=folds)) <= 1


@pytest.mark.parametrize("seed", range(5))
def test_folds_keep_groups_whole_and_are_about_equal(seed):
    rng = np.random.default_rng(seed)
    groups, labels = rng.integers(60, size=600), np.where(rng.random((600, 3)) < 0.4, np.arange(3), -1)
    fold_of = deal_folds(-np.sort(-labels), groups, 5, seed)
    assert all(len(set(fold_of[groups == group])) == 1 for group in groups)
    assert np.bincount(fold_of) == pytest.approx([120] * 5, abs=20)
