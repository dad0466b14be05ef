"""Tables that must be matched to files: competitions', Hugging Face's and Roboflow's."""

import json

import numpy as np
import pytest
from image_files import touch

from swinkit._errors import SwinkitError, UsageError
from swinkit.data.layouts.choosing import choose_layout, read_data
from swinkit.data.options import DataOptions

IDS = [f"a{index}" for index in range(12)]
PETS = ["cat", "dog"] * 6


def table(path, header, *columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [header, *(",".join(map(str, row)) for row in zip(*columns, strict=True))]
    path.write_text("\n".join(lines) + "\n")
    return path


def labels_by_file(data, root):
    return {
        path.removeprefix(f"{root}/"): (split, *(data.classes[label] for label in samples.labels[index] if label >= 0))
        for split, samples in data.splits.items()
        for index, path in enumerate(samples)
    }


def expected(pattern, split, labels=PETS, ids=IDS):
    return {pattern.format(id): (split, label) for id, label in zip(ids, labels, strict=True)}


@pytest.mark.parametrize(
    "cell", ["{}", "{}.jpg", "{}.JPG", "train_images/{}", "C:\\old\\{}.jpg", "train_images/{}.jpg"]
)
@pytest.mark.parametrize("header", ["id_code,diagnosis", "photo,animal", "Image,Class", "Pets of 2024, mine\nx,y", ""])
def test_a_competition_folder(tmp_path, cell, header):
    touch(tmp_path, [f"{split}_images/{id}.jpg" for split in ("train", "test") for id in IDS])
    table(tmp_path / "train.csv", header, map(cell.format, IDS), PETS)
    table(tmp_path / "sample_submission.csv", header, IDS, ["cat"] * 12)
    assert labels_by_file(read_data(tmp_path), tmp_path) == expected("train_images/{}.jpg", "train")
    assert labels_by_file(read_data(tmp_path / "train.csv"), tmp_path) == expected("train_images/{}.jpg", "all")


@pytest.mark.parametrize("test", [("id,site", IDS, "xy" * 6), ("id,site,label", IDS, "xy" * 6, [0] * 12)])
def test_a_test_table_without_true_labels_is_named_and_not_scored(tmp_path, test):
    touch(tmp_path, [f"{split}/{id}.jpg" for split in ("train", "test") for id in IDS])
    table(tmp_path / "train.csv", "id,site,label", IDS, "xy" * 6, [0, 1] * 6)
    table(tmp_path / "test.csv", *test)
    reading = choose_layout(tmp_path)
    assert (list(reading.read().splits), reading.unused) == (["train"], ["test.csv"])


def test_numbered_images_are_not_confused_with_other_numbers(tmp_path):
    touch(tmp_path, [f"images/{index:03}.png" for index in range(12)])
    table(tmp_path / "labels.csv", ",y,picture", range(12), [0, 1, 1] * 4, range(11, -1, -1))
    ids = [f"{index:03}" for index in range(11, -1, -1)]
    assert labels_by_file(read_data(tmp_path), tmp_path) == expected("images/{}.png", "all", "011" * 4, ids)


def test_images_in_a_sibling_folder_or_anywhere(tmp_path):
    touch(tmp_path, [f"{folder}/{id}.png" for folder in ("set/pictures", "far/away") for id in IDS])
    path = table(tmp_path / "set/labels/pets.csv", "id,label", IDS, PETS)
    assert {samples.name(0) for samples in read_data(path).splits.values()} == {"../pictures/a0.png"}
    for data in path, tmp_path / "set":
        samples = read_data(data, options=DataOptions(images=str(tmp_path / "far/away"))).splits["all"]
        assert (tmp_path / "far/away/a0.png").samefile(samples[0])


def test_an_id_in_two_folders_needs_the_option(tmp_path):
    touch(tmp_path, [f"{folder}/{id}.png" for folder in ("left", "right") for id in IDS])
    path = table(tmp_path / "pets.csv", "id,label", IDS, PETS)
    with pytest.raises(SwinkitError, match=r"line 2: 'a0' could be left/a0.png or right/a0.png.*--images DIR"):
        read_data(path)
    data = read_data(path, options=DataOptions(images="right"))
    assert labels_by_file(data, tmp_path) == expected("right/{}.png", "all")


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_hugging_face_metadata(tmp_path, suffix):
    for split in "train", "validation":
        touch(tmp_path / split, [f"{id}.png" for id in IDS])
        rows = [
            {"file_name": f"{id}.png", "text": f"photo {id}", "pet": pet} for id, pet in zip(IDS, PETS, strict=True)
        ]
        lines = map(json.dumps, rows) if suffix == "jsonl" else map(",".join, [rows[0], *map(dict.values, rows)])
        (tmp_path / split / f"metadata.{suffix}").write_text("\n".join(lines))
    both = expected("train/{}.png", "train") | expected("validation/{}.png", "val")
    assert labels_by_file(read_data(tmp_path), tmp_path) == both


@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ("1.0", "0.0"), ("True", "False"), ("1", ""), ("1", "-1")])
@pytest.mark.parametrize("seed", range(3))
def test_one_hot_columns(tmp_path, yes, no, seed):
    rng = np.random.default_rng(seed)
    marks = np.eye(3, dtype=bool)[np.arange(12) % 3] if seed == 0 else rng.random((12, 3)) < 0.5
    touch(tmp_path, [f"train/{id}.jpg" for id in IDS])
    table(tmp_path / "train/_classes.csv", "filename, ripe, raw, torn", IDS, *np.where(marks, yes, no).T)
    data = read_data(tmp_path)
    assert (data.classes, data.multi_label) == (("raw", "ripe", "torn"), seed > 0)
    assert data.splits["train"].multi_hot(3).tolist() == marks[:, [1, 0, 2]].tolist()


def test_flags_beside_another_possible_target_are_not_taken_for_the_labels(tmp_path):
    touch(tmp_path, [f"{id}.jpg" for id in IDS])
    table(tmp_path / "t.csv", "id,eyes,blur,appeal", IDS, [0, 1] * 6, [0, 1, 1] * 4, range(30, 90, 5))
    with pytest.raises(UsageError, match="--label-column 'appeal' or --label-column 'eyes,blur'"):
        read_data(tmp_path)
    assert read_data(tmp_path, "regress").classes == ("appeal",)


def test_flags_with_uncertain_cases_are_not_regressed(tmp_path):
    touch(tmp_path, [f"{id}.jpg" for id in IDS])
    table(tmp_path / "t.csv", "id,edema,mass", IDS, [0, 1, -1] * 4, [0, 1] * 6)
    with pytest.raises(SwinkitError, match="edema is '-1', not 0 or 1"):
        read_data(tmp_path, options=DataOptions(label_column=("edema,mass",)))


def test_the_label_column_is_never_the_group(tmp_path):
    touch(tmp_path, [f"{id}.jpg" for id in IDS])
    table(tmp_path / "t.csv", "id,group,subject", IDS, PETS, "pqrstu" * 2)
    assert len(set(read_data(tmp_path, options=DataOptions(label_column=("group",))).splits["all"].groups)) == 6


def test_boxes_for_a_few_images_give_way_to_labels_for_all(tmp_path):
    touch(tmp_path, [f"images/{id}.jpg" for id in IDS])
    table(tmp_path / "entries.csv", "id,finding", IDS, PETS)
    (tmp_path / "boxes.csv").write_text("id,label,xmin,ymin,xmax,ymax\na0,cat,1,1,5,5\na1,dog,2,2,6,6\n")
    reading = choose_layout(tmp_path)
    assert reading.task == "classify" and "boxes.csv" in reading.unused[0]


def test_the_options_settle_which_columns(tmp_path):
    touch(tmp_path, [f"images/{id}{side}.png" for id in IDS for side in "lr"])
    columns = [f"{id}l" for id in IDS], [f"{id}r" for id in IDS], PETS, "xyz" * 4, "ppqq" * 3
    table(tmp_path / "eyes.csv", "left,right,Pet Kind,coat,owner", *columns)
    with pytest.raises(UsageError, match="--image-column left or --image-column right"):
        read_data(tmp_path)
    with pytest.raises(UsageError, match="--label-column 'Pet Kind' or --label-column 'coat'"):
        read_data(tmp_path, options=DataOptions(image_column="right"))
    with pytest.raises(UsageError, match=r"--label-column is 'cot'.*Did you mean 'coat'"):
        read_data(tmp_path, options=DataOptions(image_column="right", label_column=("cot",)))
    data = read_data(
        tmp_path, options=DataOptions(image_column="right", label_column=("pet_kind",), group_column="owner")
    )
    assert labels_by_file(data, tmp_path) == expected("images/{}r.png", "all")
    assert len(set(data.splits["all"].groups)) == 2


def test_a_patient_s_id_is_the_group(tmp_path, caplog):
    caplog.set_level("INFO", "swinkit")
    touch(tmp_path, [f"scans/{id}.png" for id in IDS])
    table(tmp_path / "scans.csv", "id,Patient ID,finding", IDS, [1, 1, 2, 2, "NA", "NA"] * 2, PETS)
    groups = read_data(tmp_path).splits["all"].groups
    assert len(set(groups)) == 2 + 4 and groups[0] == groups[7] and "same Patient ID stay in one split" in caplog.text
    assert len(set(read_data(tmp_path, options=DataOptions(group_column="none")).splits["all"].groups)) == 12


RNG = np.random.default_rng(0)
COUNTS = np.r_[np.arange(25), RNG.binomial(24, 0.5, 275)]


@pytest.mark.parametrize(
    ("header", "values", "task"),
    [
        ("label", RNG.random(300).round(2), "regress"),
        ("age", RNG.integers(18, 81, 300), "regress"),
        ("cellCount", COUNTS, "regress"),
        ("target", RNG.integers(18, 81, 300), None),
        ("target", COUNTS, None),
        ("rbc", COUNTS, None),
        ("score", RNG.integers(1, 6, 300), None),
        ("target", np.arange(300) % 37, "classify"),
        ("class_id", RNG.integers(100, 140, 300), "classify"),
        ("severity", RNG.integers(0, 5, 300) * 1.0, "classify"),
    ],
)
def test_numbers_are_classes_or_measurements(tmp_path, header, values, task):
    path = table(tmp_path / "t.csv", f"path,{header}", [f"{index}.png" for index in range(300)], values)
    if task is None:
        with pytest.raises(UsageError, match=r"(?s)--task classify: .*--task regress: "):
            choose_layout(path)
    else:
        assert choose_layout(path).task == task
    assert read_data(path, "regress").splits["all"].values[:, 0].tolist() == values.tolist()
    assert len(read_data(path, "classify").classes) == len(set(values))


def test_several_numbers_with_gaps_slips_and_decimal_commas(tmp_path, caplog):
    touch(tmp_path, [f"{id}.png" for id in [*IDS, "x", "y", "z"]])
    rows = [f"{id};{index},5;{'' if index == 3 else f'-{index},25'};640" for index, id in enumerate(IDS)]
    (tmp_path / "t.csv").write_text(
        "\n".join(["id;fat;sugar;width", *rows, "x;lots;1;640", "y;;NA;9", "z;1;1", "z;1;2"])
    )
    data = read_data(tmp_path)
    truth = np.delete(np.c_[np.arange(12) + 0.5, -np.arange(12) - 0.25], 3, 0)
    assert data.classes == ("fat", "sugar")
    np.testing.assert_array_equal(data.splits["all"].values, truth)
    assert all(text in caplog.text for text in ("fat is 'lots'", "no number for sugar", "1 image with conflicting"))
    assert read_data(tmp_path, options=DataOptions(label_column=("sugar,fat",))).classes == ("sugar", "fat")


@pytest.mark.slow
def test_ants_and_bees_as_a_competition_folder(real_data, tmp_path):
    original = labels_by_file(read_data(source := real_data("ants-bees")), source)
    rows, truth = {"train": [], "val": []}, {}
    for index, (name, (split, label)) in enumerate(original.items()):
        id = f"{index * 7919 % 1000:04}"
        copy = f"{split}_images/{id}.{name.rpartition('.')[2]}"
        (tmp_path / copy).parent.mkdir(exist_ok=True)
        (tmp_path / copy).symlink_to(source / name)
        rows[split].append((id, label))
        truth[copy] = split, label
    touch(tmp_path, ["test_images/0000.jpg"])
    for split, each in {**rows, "sample_submission": [("0000", "ants")]}.items():
        table(tmp_path / f"{split}.csv", "id_code,insect", *zip(*each, strict=True))
    assert labels_by_file(read_data(tmp_path), tmp_path) == truth and len(truth) == 398
