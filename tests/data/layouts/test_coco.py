import copy
import itertools
import json
import random
import re

import numpy as np
import pytest
from object_files import LAYOUTS, TRUTH, coco_document, contents, export, read_objects, write
from pycocotools.coco import COCO

from swinkit._errors import SwinkitError
from swinkit.data.layouts import coco
from swinkit.data.layouts.choosing import RELEASED, read_data
from swinkit.data.objects import rle

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")


@pytest.fixture
def document():
    return coco_document(TRUTH["train"])


@pytest.fixture
def read(tmp_path):
    export(tmp_path, **LAYOUTS["coco, plain"])
    return lambda document: read_objects(write(tmp_path / "train.json", document).parent)


def runs_of(mask):
    runs = [len(list(run)) for _, run in itertools.groupby(mask.T.ravel())]
    return [0, *runs] if mask[0, 0] else runs


def test_masks_of_every_form_equal_those_of_pycocotools(read, document, tmp_path):
    rng = np.random.default_rng(0)
    document["annotations"] = []
    for id in range(90):
        mask = rng.random((48, 64)) < rng.choice([0.002, 0.5, 0.99])
        polygons = [rng.uniform(-9, 70, 2 * rng.integers(3, 9)).round(1).tolist() for _ in range(rng.integers(1, 4))]
        segmentation = [polygons, rle.encode(mask), {"size": [48, 64], "counts": runs_of(mask)}][id % 3]
        entry = {"id": id, "image_id": 0, "category_id": 1, "bbox": [1, 1, 9, 9], "iscrowd": int(id % 3 == 2)}
        document["annotations"].append({**entry, "segmentation": segmentation})
    objects, peer = read(document).annotations.objects(0), COCO(tmp_path / "train.json")
    expected = np.stack([peer.annToMask(entry) for entry in document["annotations"]])
    assert np.array_equal(objects.masks(), expected)
    assert np.array_equal(objects.select(objects.crowd).masks(), expected[2::3])
    assert objects.areas.tolist() == [area or 81 for area in expected.sum((1, 2))]


def test_an_image_takes_only_its_own_masks_from_a_file_in_any_order(read, document):
    document["annotations"] = [
        {"image_id": image, "category_id": 1, "segmentation": [[1, 1, 5, 1, 5, 5, 1, 5]], "bbox": [0, 0, 6 + id, 6]}
        for id, image in enumerate((0, *[10] * 98, 0))
    ]
    annotations = read(document).annotations
    objects = annotations.objects(0)
    assert objects.masks().sum((1, 2)).tolist() == [16, 16]
    assert len(objects.packed) == len(annotations.packed) / 50


def test_a_box_without_a_mask_and_a_mask_without_a_box(read, document):
    first, second, third = document["annotations"]
    first.update(segmentation=[[1, 2, 3, 4]], area=7.5)
    second.update(segmentation=[10, 10, 30, 10, 30, 20, 10, 20], bbox=[])
    third.update(segmentation=[[0, 0, 9e8, 0, 0, 9e8]])
    annotations = read(document).annotations
    objects = annotations.objects(0)
    assert objects.has_mask.tolist() == [False, True]
    assert objects.rle(0) is None
    assert objects.areas.tolist() == [7.5, 200]
    assert objects.boxes[1].tolist() == [10, 10, 30, 20]
    assert annotations.objects(1).masks().all()


@pytest.mark.parametrize("ids", [(0, 1, 2), (90, 7, 13), ("z", "y", "x")])
def test_each_split_keeps_its_own_ids(ids, read):
    document = coco_document(TRUTH["train"], ids)
    document["annotations"].reverse()
    document["images"][2]["id"] = "empty"
    dataset = read(document)
    annotations, cat = dataset.annotations, dataset.classes.index("cat")
    assert contents(dataset)["val"] == TRUTH["val"]
    assert sorted(contents(dataset)["train"]["a.jpg"][1]) == TRUTH["train"]["a.jpg"][1]
    assert [annotations.image_id(row) for row in dataset.splits["train"].rows] == [0, 10, "empty"]
    assert [annotations.category_id(samples.rows[0], cat) for samples in dataset.splits.values()] == [ids[0], 1]


def test_a_class_that_one_file_lacks_gets_an_unused_id(read, document):
    document["categories"].append({"id": 0, "name": "bird"})
    dataset = read(document)
    row = dataset.splits["val"].rows[0]
    assert len({dataset.annotations.category_id(row, label) for label in range(4)}) == 4


@pytest.mark.parametrize("project", ["pets", "cat"])
def test_roboflows_project_is_no_class(project, read, document):
    for category in document["categories"]:
        category["supercategory"] = project
    document["categories"].insert(0, {"id": 0, "name": project, "supercategory": "none"})
    dataset = read(document)
    assert dataset.classes == ("cat", "dog", "traffic light")
    assert dataset.annotations.category_id(0, 0) == 1


def test_cvats_painted_masks_and_turned_boxes(read, document):
    first, second, _ = document["annotations"]
    first["attributes"] = {"occluded": False, "rotation": 90.0}
    second.update(iscrowd=1, attributes={"occluded": False}, segmentation={"size": [48, 64], "counts": [5, 3067]})
    objects = read(document).annotations.objects(0)
    assert objects.boxes[0].tolist() == pytest.approx([0, 10, 24, 26])
    assert not objects.crowd.any()


def test_empty_boxes_are_dropped_and_long_ones_clipped(read, document, caplog):
    boxes = [[5, 5, 0, 9], [70, 5, 9, 9], [-5, 40, 20, 20], [0, 0, 64.5, 48]]
    document["annotations"] = [{"id": id, "image_id": 0, "category_id": 1, "bbox": box} for id, box in enumerate(boxes)]
    dataset = read(document)
    assert dataset.annotations.objects(0).boxes.tolist() == [[0, 40, 15, 48], [0, 0, 64, 48]]
    assert (dataset.dropped, dataset.clipped) == (2, 1)
    assert "train.json, annotation id 0 (and 1 more)" in caplog.text


def test_a_size_that_is_not_stated_is_the_images(read, document):
    document["images"][0].update(width=None, height=None)
    assert contents(read(document)) == TRUTH


CAT, DOG = TRUTH["train"]["a.jpg"][1]


@pytest.mark.parametrize(
    ("change", "kept", "message"),
    [
        ({"image_id": 5}, [], "annotation id 2: its image_id, 5, is not among"),
        ({"category_id": 9}, [], "annotation id 2: its category_id, 9, is not among"),
        ({"bbox": [1, 2, 3]}, [], "annotation id 2: its bbox is"),
        ({"bbox": None, "id": None}, [], "annotation number 2: it has no bbox"),
        ({"bbox": [1, 2, float("nan"), 4]}, [], "annotation id 2: its bbox is nan"),
        ({"bbox": [9, 9, -3, 4]}, [("dog", 6, 9, 9, 13)], "annotation id 2"),
        ({"bbox": "?", "segmentation": [[1, 1, 5, 1, 5, 5, 1, 5]]}, [("dog", 1, 1, 5, 5)], "annotation id 2: its bbox"),
        ({"segmentation": [[1, 2, 3, 4, 5, 6, 7]]}, [DOG], "annotation id 2: a polygon"),
        ({"segmentation": {"size": [48, 64], "counts": [9, 9999]}}, [DOG], "annotation id 2: .* 10,008 pixels"),
        ({"segmentation": {"size": [48, 64], "counts": "0oo"}}, [DOG], "annotation id 2: .* not COCO's"),
        ({"segmentation": {"size": [2, 3], "counts": [1, 5]}}, [DOG], "annotation id 2: its mask is 3 x 2"),
    ],
)
def test_an_odd_annotation_is_mended_or_left_out_by_name(change, kept, message, read, document, caplog):
    document["annotations"][1].update(change)
    assert contents(read(document))["train"] == TRUTH["train"] | {"a.jpg": ((64, 48), [CAT, *kept])}
    assert re.search(f"train.json, {message}", caplog.text)


@pytest.mark.parametrize(
    ("change", "lost"),
    [({"id": 0}, ["a.jpg", "empty.png"]), ({"file_name": None}, ["empty.png"]), ({"width": 1e9}, [])],
)
def test_an_odd_image_entry_costs_only_the_images_in_doubt(change, lost, read, document):
    document["images"][2].update(change)
    assert contents(read(document))["train"] == {key: value for key, value in TRUTH["train"].items() if key not in lost}


def test_an_image_listed_twice_has_the_objects_of_both(read, document):
    document["images"].append({**document["images"][0], "id": 77})
    document["annotations"][1]["image_id"] = 77
    dataset = read(document)
    assert contents(dataset) == TRUTH and len(dataset.splits["train"]) == 3


@pytest.mark.parametrize(("odd", "kept"), [({"id": 1, "name": "bird"}, [DOG]), ({"name": "bird"}, [CAT, DOG])])
def test_an_odd_category_costs_only_its_own_objects(odd, kept, read, document, caplog):
    document["categories"].append(odd)
    assert contents(read(document))["train"]["a.jpg"][1] == kept
    assert "Categories that cannot be read" in caplog.text


def test_ignored_and_repeated_objects_except_in_released_runs(read, document, tmp_path):
    document["annotations"][0]["ignore"] = 1
    document["annotations"].append({**document["annotations"][1], "id": 9})
    assert read(document).annotations.objects(0).difficult.tolist() == [True, False]
    assert read_data(tmp_path, "detect", record=RELEASED).annotations.objects(0).difficult.tolist() == [False] * 3


def many_boxes(document, count):
    return [{**document["annotations"][0], "id": id, "bbox": [id, 5, 9, 9]} for id in range(count)]


def test_a_fault_in_many_objects_is_refused(read, document):
    document["annotations"] = many_boxes(document, 50)
    for entry in document["annotations"][:5]:
        entry["category_id"] = 9
    assert len(read(document).annotations.objects(0)) == 45
    document["annotations"][5]["bbox"][2] = -1
    with pytest.raises(SwinkitError, match=r"annotation id 0: its category_id.* for train .* 6 of 50"):
        read(document)


def test_one_polygon_among_boxes_does_not_ask_for_masks(read, document):
    document["annotations"] = many_boxes(document, 30)
    document["annotations"][3]["segmentation"] = [[3, 5, 12, 5, 12, 14]]
    annotations = read(document).annotations
    assert len(annotations.objects(0)) == 30 and not annotations.has_mask.any()


def test_categories_counted_from_another_number_are_refused(read, document):
    document["annotations"] = many_boxes(document, 50)
    document["annotations"][0]["category_id"] = document["annotations"][1]["category_id"] = 0
    with pytest.raises(SwinkitError, match="count the categories from 0"):
        read(document)


def test_boxes_given_by_their_corners_are_refused(read, document):
    document["annotations"] = many_boxes(document, 50)
    for id, entry in enumerate(document["annotations"]):
        entry["bbox"] = [id, 5, id + 9, 14]
    with pytest.raises(SwinkitError, match="left, top, right, bottom"):
        read(document)


def test_a_looping_link_hides_only_itself(read, document, tmp_path):
    (tmp_path / "latest").symlink_to("latest")
    assert contents(read(document)) == TRUTH
    (tmp_path / "test.json").symlink_to("test.json")
    with pytest.raises(SwinkitError, match=r"test\.json: Too many levels"):
        read(document)


def test_deep_nesting(read):
    with pytest.raises(SwinkitError, match=r"train\.json: its JSON is nested too deeply"):
        read("[" * 100_000)


@pytest.mark.parametrize("length", [0, 10, 300])
def test_a_file_that_is_cut_off_is_not_passed_over(length, read, document):
    with pytest.raises(SwinkitError, match=r"train\.json: it is not valid JSON"):
        read(json.dumps(document)[:length])


def test_boxes_in_fractions_are_refused(read, document):
    for entry in document["annotations"]:
        entry["bbox"] = [0.1, 0.2, 0.5, 0.5]
    with pytest.raises(SwinkitError, match="fractions"):
        read(document)


def test_splits_with_no_images_or_no_annotations_are_left_out(read, document, tmp_path, caplog):
    write(tmp_path / "test.json", {"images": document["images"], "categories": []})
    write(tmp_path / "everything.json", document)
    assert contents(read(coco_document({"gone.jpg": TRUTH["train"]["a.jpg"]}))) == {"val": TRUTH["val"]}
    assert all(name in caplog.text for name in ("test.json", "everything.json", "gone.jpg"))


def test_two_files_for_the_same_images(read, document, tmp_path):
    write(tmp_path / "train_old.json", document)
    with pytest.raises(SwinkitError, match=r"train.json lists images/a.jpg too"):
        read(document)


def test_the_size_limit(read, document, monkeypatch):
    monkeypatch.setattr(coco, "MAX_SPLIT_BYTES", 100)
    with pytest.raises(SwinkitError, match="the limit is"):
        read(document)


def test_any_value_anywhere_loads_or_is_refused_clearly(read, document):
    document["annotations"][0].update(segmentation=[[1, 1, 9, 1, 9, 9]], area=3, iscrowd=0, attributes={"rotation": 0})
    document["annotations"][1]["segmentation"] = {"size": [48, 64], "counts": [5, 3067]}
    values = [None, True, -1, 0, 0.5, 1e308, 10**400, "", "x", "\0", "\ud800", [], [[]], [[1], 2], {}, {"a": 1}]
    rng, refused = random.Random(0), 0
    for _ in range(300):
        parent = broken = copy.deepcopy(document)
        while True:
            key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if not isinstance(parent[key], dict | list) or rng.random() < 0.15:
                break
            parent = parent[key]
        parent[key] = rng.choice(values)
        try:
            objects = read(broken).annotations.objects(0)
        except SwinkitError as error:
            assert "train.json" in str(error)
            refused += 1
        else:
            assert objects.masks().shape == (len(objects), *objects.size)
    assert 0 < refused < 150
