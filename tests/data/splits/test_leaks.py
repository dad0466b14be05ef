"""No image is scored by a model that trained on it. Each file is the same picture, followed by a text that names it."""

import io
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from training_helpers import training_splits

from swinkit._errors import SwinkitError, UsageError
from swinkit.data.layouts.choosing import read_data
from swinkit.data.readers.base import Window
from swinkit.data.samples import Samples
from swinkit.data.splits import choose_split, contents, independent_groups
from swinkit.data.splits.seen import Memory, extend_record
from swinkit.data.splits.training import HoldOut, divide


def png(pixels):
    Image.fromarray(pixels.astype(np.uint8)).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


PICTURE, MASK = png(np.arange(64).reshape(8, 8)), png(np.eye(8))


def write(root, files, start=PICTURE):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(start + text.encode())
    return root


def photos(folder, numbers):
    return {f"{folder}/{'ab'[number % 2]}/{folder}{number}.jpg": f"photo {number}" for number in numbers}


def texts(samples):
    return {Path(path).read_bytes().removeprefix(PICTURE).decode() for path in samples or ()}


def numbers(samples):
    return {int(text.split()[1]) for text in texts(samples)}


def run(data, start=None, **how):
    """What a run would train and score on, and a stand-in for its model."""
    record = start and start.image_record
    splits = divide(data, HoldOut(**how), Memory(record)).apply(data).splits
    return splits, SimpleNamespace(image_record=extend_record(record, splits["train"], splits.get("val")), source=None)


def as_folders(root, images):
    return write(root, {Path(split, "ab"[source % 2], name): text for split, name, source, text in images}), 1


def as_table(root, images):
    """Every three sources are one patient."""
    write(root, {f"files/{name}": text for _, name, _, text in images})
    rows = [f"files/{name},{'ab'[source % 2]},p{source // 3},{split or 'train'}" for split, name, source, _ in images]
    return write(root, {"labels.csv": "\n".join(["path,label,patient_id,split", *rows])}, b"") / "labels.csv", 3


def as_masks(root, images):
    write(root, {Path("masks", split, name).with_suffix(".png"): "" for split, name, *_ in images}, MASK)
    return write(root, {Path("images", split, name): text for split, name, _, text in images}), 1


def as_yolo(root, images):
    write(root, {Path(split, "labels", name).with_suffix(".txt"): "0 .5 .5 .5 .5" for split, name, *_ in images}, b"")
    return write(root, {Path(split, "images", name): text for split, name, _, text in images}), 1


def random_data(root, rng):
    """Some of 45 sources, with copies and variants, in random splits. Gives the path, and the sources in a group."""
    splits, images = [[""], ["train", "val"], ["train", "test"], ["train", "val", "test"]][rng.integers(4)], []
    for source in rng.permutation(45)[: rng.integers(25, 45)].tolist():
        for _ in range(rng.integers(1, 3)):
            split, is_roboflow = splits[0] if rng.random() < 0.7 else rng.choice(splits), source % 3 == 0
            name = f"s{source}_jpg.rf.{rng.integers(2**60):032x}.jpg" if is_roboflow else f"{rng.integers(10**9)}.jpg"
            images.append((split, name, source, f"photo {source} {rng.integers(3) * is_roboflow}"))
    return rng.choice([as_folders, as_table, as_masks, as_yolo])(root, images)


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 24))])
def test_no_scored_image_was_ever_trained_on_in_a_chain_of_runs(tmp_path, seed):
    rng, model, trained, chose_weights = np.random.default_rng(seed), None, set(), set()
    for step in range(3):
        path, sources_per_group = random_data(tmp_path / str(step), rng)
        data = read_data(path)
        how = {"folds": 3, "fold": int(rng.integers(4))} if rng.random() < 0.3 else {"val_fraction": 0.3}
        splits, model = run(data, model, seed=step, **how)
        groups = [{number // sources_per_group for number in numbers(samples)} for samples in splits.values()]
        assert sum(map(len, groups)) == len(set().union(*groups))
        assert step or "val" in splits
        trained |= texts(splits["train"])
        chose_weights |= texts(splits.get("val"))
        assert not texts(splits.get("val")) & trained and not texts(splits.get("test")) & (trained | chose_weights)

        for other in data, read_data(random_data(tmp_path / f"other{step}", rng)[0]):
            for split in None, "val", "test":
                try:
                    name, scored = choose_split(other, split, model)
                except SwinkitError:
                    assert other is not data or (split or "val") not in splits or (not split and "test" in data.splits)
                    continue
                assert scored and not texts(scored) & (trained | chose_weights if name == "test" else trained)
                assert other is not data or texts(scored) >= texts(splits.get(name))


def test_overlap_leaves_the_earlier_split_with_a_count(tmp_path, caplog):
    files = photos("train", range(20)) | photos("val", range(16, 26)) | photos("test", [0, 1, 25, 26])
    data = training_splits(read_data(write(tmp_path, files)))
    assert list(map(numbers, data.splits.values())) == [set(range(2, 16)), set(range(16, 25)), {0, 1, 25, 26}]
    assert {split: numbers(each) for split, each in data.left_out.items()} == {
        "train": {0, 1, *range(16, 20)},
        "val": {25},
    }
    assert "Left out 4 of the 18 train images" in caplog.text and "Left out 1 of the 10 val images" in caplog.text


def test_a_split_that_is_a_copy_gives_no_score(tmp_path, caplog):
    data = read_data(write(tmp_path, photos("train", range(20)) | photos("val", range(20)) | photos("test", range(20))))
    splits, model = run(data)
    assert {split: len(samples) for split, samples in splits.items()} == {"train": 16, "val": 4}
    assert caplog.text.count("gives no score") == 2
    assert (scored := choose_split(data, None, model)[1]) and (len(scored), texts(scored)) == (4, texts(splits["val"]))
    with pytest.raises(SwinkitError, match="trained or validated on all the 20 test images"):
        choose_split(data, "test", model)


def test_a_later_run_keeps_the_split_and_divides_only_the_new_images(tmp_path):
    first, model = run(read_data(write(tmp_path, photos("x", range(50))) / "x"))
    second, _ = run(read_data(write(tmp_path, photos("x", range(50, 70))) / "x"), model, seed=5)
    assert numbers(second["val"]) & set(range(50)) == numbers(first["val"])
    assert len(numbers(second["val"]) - set(range(50))) == 4


def test_eval_knows_images_by_content_and_other_data_by_its_own(tmp_path, caplog):
    splits, model = run(read_data(write(tmp_path, photos("x", range(50))) / "x"))
    renamed = read_data(write(tmp_path, photos("y", range(55))) / "y")
    assert numbers(choose_split(renamed, None, model)[1]) == numbers(splits["val"])
    assert [len(choose_split(renamed, split, model)[1]) for split in ("train", "all")] == [45, 55]
    shared = [min(numbers(samples)) for samples in splits.values()]
    name, scored = choose_split(read_data(write(tmp_path, photos("z", [*shared, *range(100, 130)])) / "z"), None, model)
    assert (name, numbers(scored)) == ("all", {shared[1], *range(100, 130)})
    assert "Left out 1 of the 32 images" in caplog.text
    with pytest.raises(SwinkitError, match="trained on all the 40 images"):
        choose_split(read_data(write(tmp_path, photos("w", numbers(splits["train"]))) / "w"), None, model)


def test_folds_cover_train_and_val_once_and_eval_finds_each(tmp_path):
    data = read_data(write(tmp_path, photos("train", range(20)) | photos("val", range(20, 30)) | photos("test", [30])))
    runs = [run(data, folds=3, fold=fold) for fold in (1, 2, 3, 0)]
    held = [numbers(splits["val"]) for splits, _ in runs]
    assert sorted(number for fold in held[:3] for number in fold) == list(range(30)) and held[2] == held[3]
    assert [numbers(choose_split(data, None, model)[1]) for _, model in runs] == held
    for how, message in (
        ({"folds": 3}, "go together"),
        ({"folds": 3, "fold": 4}, "3 folds"),
        ({"folds": 31, "fold": 0}, "only 30"),
    ):
        with pytest.raises(UsageError, match=message):
            run(data, **how)


def test_variants_of_one_source_are_a_group_but_not_across_classes(tmp_path):
    uuid = "0a1b2c3d-0000-4000-8000-00000000000"
    names = ["a/1_jpg.rf.0f.jpg", "a/1_jpg.rf.Zq9.jpg", "b/1_jpg.rf.77.jpg", "a/2_jpg.rf.0f.jpg"]
    names += [f"b/b_original_{source}.jpg_{uuid}{copy}.jpg" for source, copy in ("x1", "x2", "y3")]
    samples = Samples.of(str(tmp_path), names, [["ab".index(name[0])] for name in names])
    groups = independent_groups(samples, multi_label=False).tolist()
    assert [groups.index(group) for group in groups] == [0, 0, 2, 3, 4, 4, 6]


def test_only_files_of_equal_size_are_opened_and_each_only_once(tmp_path, monkeypatch):
    files = {f"{'ab'[size % 2]}/{size}.jpg": "x" * size for size in range(1, 21)} | {"a/twin.jpg": "y" * 20}
    opened, file_key = [], contents.file_key
    monkeypatch.setattr(contents, "file_key", lambda path: opened.append(Path(path).name) or file_key(path))
    splits = training_splits(read_data(write(tmp_path, files))).splits
    assert sorted(opened) == ["20.jpg", "twin.jpg"]
    record = extend_record(None, *splits.values())
    assert len(opened) == 21 == len(record.trained + record.validated) / 6


@pytest.mark.parametrize("suffix", [".bmp", ".tif", ".png", ".jpg"])
def test_images_that_differ_in_one_spot_have_different_keys(tmp_path, suffix):
    pixels, keys = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8), set()
    for row in range(0, 256, 16):
        changed = pixels.copy()
        changed[row, 100] ^= 128
        Image.fromarray(changed).save(path := tmp_path / f"{row}{suffix}", compress_level=0, quality=95)
        keys.add(contents.file_key(os.fspath(path)))
    assert len(keys) == 16 and contents.file_key(shutil.copy(path, tmp_path / "copy")) in keys


def test_a_window_and_its_whole_file_count_as_each_other_but_two_windows_do_not(tmp_path):
    root = str(write(tmp_path, {"scene.tif": "scene", "copy.tif": "scene"}))
    whole, windows = Samples.of(root, ["copy.tif"]), [Window(0, 0, 8, 8), Window(0, 8, 8, 8)]
    blocks = Samples.of(root, ["scene.tif"] * 2, windows=windows)
    on_a_block, on_the_whole = (Memory(extend_record(None, train, None)) for train in (blocks.select([0]), whole))
    assert on_a_block.recall(blocks).trained.tolist() == [True, False]
    assert on_a_block.recall(whole).trained.all() and on_the_whole.recall(blocks).trained.all()
