"""Which reading is chosen, what is said about the rest, and that a run's record makes the same choice again."""

import json
import os
import re
import shlex
import shutil

import numpy as np
import pytest
from image_files import touch
from mask_files import blocks, photo_of, save

from swinkit._errors import SwinkitError, UsageError
from swinkit.data.layouts.choosing import RELEASED, choose_layout, read_data
from swinkit.data.options import DataOptions

PETS = [f"{pet}/{index}.jpg" for pet in ("cat", "dog") for index in range(6)]


def table(path, header, rows):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))


def offered(path):
    """The reading that each option in the refusal selects."""
    with pytest.raises(UsageError, match="Choose one") as refusal:
        choose_layout(path)
    readings = []
    for line in str(refusal.value).splitlines()[1:]:
        words = shlex.split(line.partition(": ")[0])
        if words[1:] == ["as", "the", "data"]:
            readings.append(choose_layout(words[0]))
        else:
            options = {flag[2:]: value for flag, value in zip(words[::2], words[1::2], strict=True)}
            readings.append(choose_layout(path, options.get("task"), DataOptions.parse(options)))
    return readings


@pytest.mark.parametrize(
    "folders",
    [
        ("train_images", "test_images"),
        ("images", "depth"),
        ("gt", "input"),
        ("batch1", "batch2"),
        ("100CANON", "101_PANA"),
        ("2024-05-17", "2024-06-01"),
        ("ISIC_Training", "ISIC_Test"),
    ],
)
def test_folders_that_only_store_images_are_not_classes(tmp_path, folders):
    touch(tmp_path, [f"{folder}/{index}.jpg" for folder in folders for index in range(3)] + ["labels.xlsx"])
    with pytest.raises(SwinkitError, match=r"no class folders.*labels\.xlsx"):
        choose_layout(tmp_path)
    assert read_data(tmp_path, options=DataOptions(layout="folders")).classes == tuple(sorted(folders))


def test_cases_with_a_mask_for_each_object_are_not_classes(tmp_path):
    touch(tmp_path, [f"{case}/{name}.png" for case in "abc" for name in (f"images/{case}", "masks/x", "masks/y")])
    with pytest.raises(SwinkitError, match="cannot be matched to images"):
        choose_layout(tmp_path)


def test_folders_named_like_ids_give_way_to_any_labels(tmp_path):
    names = [f"P{patient}/scan{patient}{index}.png" for patient in (10, 11, 12) for index in range(2)]
    assert len(read_data(touch(tmp_path, names)).classes) == 3
    touch(tmp_path, [name.replace(".png", ".mat") for name in names])
    with pytest.raises(UsageError, match=r"scan100\.mat and 5 more.*--layout folders"):
        choose_layout(tmp_path)
    table(tmp_path / "t.csv", "scan,outcome", zip(names, ["good", "bad"] * 3, strict=True))
    assert read_data(tmp_path).classes == ("bad", "good")


@pytest.mark.parametrize(
    ("header", "label"),
    [
        ("path,label", lambda name: name[:3].upper()),
        ("path,label", lambda name: int(name.startswith("dog"))),
        ("file,camera", lambda name: "xy"[int(name[4]) % 2]),
        ("path,label,score", lambda name: "cat,0.9"),
    ],
)
def test_class_folders_beside_a_table_that_agrees_or_holds_other_facts(tmp_path, header, label):
    table(touch(tmp_path, PETS) / "t.csv", header, [(name, label(name)) for name in PETS])
    reading = choose_layout(tmp_path)
    assert (reading.layouts, reading.read().classes) == (["folders"], ("cat", "dog"))
    assert len(reading.unused) == 1 and "t.csv" in reading.unused[0]


def test_a_patient_s_folder_is_a_group_unless_it_is_a_class(tmp_path):
    touch(tmp_path, [f"{kind}/Patient_{n}/{scan}.png" for kind in ("ill", "well") for n in "123" for scan in "ab"])
    readings = read_data(tmp_path), read_data(tmp_path, options=DataOptions(group_column="none"))
    assert [len(set(data.splits["all"].groups)) for data in (*readings, read_data(tmp_path / "ill"))] == [6, 12, 6]


def test_a_table_that_agrees_and_knows_the_patients_is_preferred(tmp_path):
    table(touch(tmp_path, PETS) / "t.csv", "path,label,patient_id", [(name, name[:3], name[4]) for name in PETS])
    assert len(set(read_data(tmp_path).splits["all"].groups)) == 6


def test_where_two_readings_differ_each_option_that_is_offered_works(tmp_path):
    touch(tmp_path, PETS)
    for name, step in ("a.csv", 1), ("b.csv", 2):
        table(tmp_path / name, "path,label", [(path, "xy"[int(path[4]) // step % 2]) for path in PETS])
    assert [re.search(r"folders|\w\.csv", each.summary)[0] for each in offered(tmp_path)] == [
        "folders",
        "a.csv",
        "b.csv",
    ]


def test_class_folders_with_masks_are_for_either_task_and_no_mask_is_an_image(tmp_path):
    for seed, name in enumerate(PETS):
        save(tmp_path / name, photo_of(blocks([0, 1], seed)))
        save(tmp_path / name.replace(".jpg", "_mask.png"), blocks([0, 255], seed))
    readings = offered(tmp_path)
    assert [each.task for each in readings] == ["classify", "segment"]
    for samples in (each.read().splits["all"] for each in readings):
        assert [samples.name(index) for index in range(len(samples))] == PETS


def test_each_split_is_read_by_its_own_evidence(tmp_path, caplog):
    touch(tmp_path, [f"train/{name}" for name in PETS] + ["val/images/a.jpg", "val/images/b.jpg"])
    table(tmp_path / "val/labels.csv", "id,label", [("a", "Dog"), ("b", "dog")])
    reading = choose_layout(tmp_path)
    data = reading.read()
    assert (reading.layouts, data.classes, len(data.splits["train"])) == (["folders", "table"], ("cat", "dog"), 12)
    assert (data.splits["val"].name(1), data.splits["val"].labels.tolist()) == ("val/images/b.jpg", [[1], [1]])
    assert "left out" not in caplog.text
    table(tmp_path / "val/labels.csv", "id,label", [("a", 0), ("b", 1)])
    with pytest.raises(SwinkitError, match="no class in common"):
        read_data(tmp_path)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (None, {"layout": "tabel"}, "Did you mean 'table'"),
        (None, {"label_column": "x"}, "class folders .* --label-column does nothing"),
        (None, {"ignore_index": 0}, "ignore_index is for --task segment"),
        (None, {"masks": "absent"}, "--masks is absent, and there is no such folder"),
        ("segment", {}, "holds no labels to segment. It has the class folders"),
    ],
)
def test_an_option_is_never_passed_over(tmp_path, task, options, message):
    with pytest.raises(SwinkitError, match=message):
        choose_layout(touch(tmp_path, PETS), task, DataOptions.parse(options))


def test_a_record_outlasts_a_move_and_new_files(tmp_path, monkeypatch):
    monkeypatch.chdir(touch(tmp_path, [f"data/pics/{name}" for name in PETS]))
    table(
        tmp_path / "data/b.csv", "id,size,coat", [(name, "sl"[len(name) % 2], "xy"[int(name[4]) % 2]) for name in PETS]
    )
    options = DataOptions(images="data/pics", label_column=("coat",))
    record = json.loads(json.dumps(choose_layout("data", None, options).record()))
    shutil.move("data", "moved")
    table(tmp_path / "moved/a.csv", "id,coat", [(name, name[:3]) for name in PETS])
    again = choose_layout("moved", "classify", options, record=record)
    assert (again.read().classes, again.record()) == (("x", "y"), record)
    for name in "ab":
        (tmp_path / f"moved/{name}.csv").unlink()
    with pytest.raises(SwinkitError, match="no longer holds the labels"):
        choose_layout("moved", "classify", options, record=record)


def test_a_released_run_resumes_on_what_it_read_even_if_that_was_wrong(tmp_path):
    touch(tmp_path, [f"{split}_images/{index}.jpg" for split in ("train", "test") for index in range(4)])
    table(tmp_path / "train.csv", "id,label", enumerate("abab"))
    assert read_data(tmp_path, "classify", record=RELEASED).classes == ("test_images", "train_images")


def test_a_link_that_loops_hides_only_itself(tmp_path):
    touch(tmp_path, [f"images/{index}.jpg" for index in range(4)])
    table(tmp_path / "t.csv", "id,label", enumerate("abab"))
    for link in "loop", "loop.csv", "images/loop", "images/1":
        (tmp_path / link).symlink_to(link.rpartition("/")[2])
    (tmp_path / "images/up").symlink_to(tmp_path)
    assert len(read_data(tmp_path).splits["all"]) == 4
    with pytest.raises(SwinkitError, match="does not exist"):
        read_data(tmp_path / "loop")


def test_choosing_opens_few_files(tmp_path, monkeypatch):
    first = save(tmp_path / "first.png", np.zeros((8, 8), np.uint8))
    for name in (f"{a}/{b}/{index}.png" for a in "abcdefghijk" for b in "lmnopqrstuv" for index in range(8)):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        os.link(first, tmp_path / "data" / name)
    opened, original = [], type(first).open
    monkeypatch.setattr(type(first), "open", lambda path, *args: opened.append(path) or original(path, *args))
    assert choose_layout(tmp_path / "data").task == "classify"
    assert 0 < len(set(opened)) < 200


def test_dicom_files_with_no_suffix_are_grouped_by_patient(tmp_path):
    pydicom = pytest.importorskip("pydicom")
    for index, name in enumerate(["ill/IM0", "ill/IM1", "ill/1.2.840.7", "well/scan", "well/a.dcm", "well/DICOMDIR"]):
        tags = pydicom.Dataset()
        tags.PatientID, tags.SOPClassUID, tags.SOPInstanceUID = f"P{index % 2}", "1.2.3", "1.2.4"
        tags.set_pixel_data(np.full((4, 4), index, np.uint16), "MONOCHROME2", 16)
        tags.save_as(touch(tmp_path, [name, "well/README"]) / name, enforce_file_format=True)
    samples = read_data(tmp_path).splits["all"]
    groups = {samples.name(index): group for index, group in enumerate(samples.groups)}
    assert (
        groups["ill/IM0"] == groups["ill/1.2.840.7"] == groups["well/a.dcm"] != groups["ill/IM1"] == groups["well/scan"]
    )
    assert (
        len(groups) == len(set(read_data(tmp_path, options=DataOptions(group_column="none")).splits["all"].groups)) == 5
    )


@pytest.mark.parametrize(
    ("inside", "beside", "split"), [("images", "meta/a.txt", "all"), ("train_images", "test_images/a.jpg", "train")]
)
def test_class_folders_inside_a_folder_of_images(tmp_path, inside, beside, split):
    data = read_data(touch(tmp_path, [f"{inside}/{name}" for name in PETS] + [beside, "sample_submission.csv"]))
    assert (data.classes, len(data.splits[split])) == (("cat", "dog"), 12)


def test_a_lone_folder_of_unlabelled_test_images_is_no_class(tmp_path):
    data = read_data(touch(tmp_path, [*(f"train/{name}" for name in PETS), "test/unknown/1.jpg"]))
    assert (data.classes, list(data.splits)) == (("cat", "dog"), ["train"])


def test_patients_folders_beside_a_table_of_patients_are_not_classes(tmp_path):
    touch(tmp_path, [f"P{patient}/{scan}.png" for patient in range(3) for scan in "ab"])
    table(tmp_path / "patients.csv", "patient,stage", [("P0", "early"), ("P1", "late"), ("P2", "late")])
    with pytest.raises(UsageError, match=r"patients\.csv"):
        choose_layout(tmp_path)
