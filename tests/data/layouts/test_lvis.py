import json

import numpy as np
import pytest
from object_files import LAYOUTS, TRUTH, coco_document, contents, export, read_objects, write

from swinkit.tasks.detect.inference import Detections
from swinkit.tasks.detect.metrics import score


@pytest.fixture
def root(tmp_path):
    """Validation takes a.jpg from COCO's training folder. It has no traffic light, and its dogs are not all marked."""
    export(tmp_path, "{}2017")
    folders = {name: f"{split}2017" for split, images in TRUTH.items() for name in images}
    for split, names in {"train": ["b café.v2.jpg", "empty.png"], "val": ["a.jpg", "c.jpg"]}.items():
        document = coco_document({name: (TRUTH["train"] | TRUTH["val"])[name] for name in names})
        for image in document["images"]:
            name = image.pop("file_name")
            image["coco_url"] = f"http://images.cocodataset.org/{folders[name]}/{name}"
            image["neg_category_ids"], image["not_exhaustive_category_ids"] = (
                ([3], [2]) if name == "a.jpg" else ([], [])
            )
        write(tmp_path / f"lvis_v1_{split}.json", document)
    return tmp_path


def test_images_are_found_by_their_urls(root, caplog):
    dataset = read_objects(root)
    assert contents(dataset)["val"] == {"a.jpg": TRUTH["train"]["a.jpg"]} | TRUTH["val"]
    assert dataset.format == "LVIS" and not caplog.text


def test_coco_beside_it_is_read_on_request(root):
    export(root, **LAYOUTS["coco"])
    assert contents(read_objects(root, layout="coco")) == TRUTH
    assert read_objects(root, layout="lvis").format == "LVIS"


def test_only_fully_annotated_classes_have_false_positives(root):
    dataset = read_objects(root)
    truth = [dataset.annotations.objects(row) for row in dataset.splits["val"].rows]
    stray = np.tile(np.float32([0, 16, 3, 20]), (3, 1))
    found = [Detections(each.size, stray, np.full(3, 0.9), np.arange(3), None) for each in truth]
    matches = score(truth, found, dataset.classes).matches
    assert [each.wrong.tolist() for each in matches] == [[True, False, True], [True, True, False]]
    assert [len(each.found_at) for each in matches] == [2, 3]


def test_a_file_whose_images_fill_its_first_megabyte(root):
    document = json.loads((root / "lvis_v1_val.json").read_text())
    document["images"][0]["padding"] = "x" * 2**20
    assert read_objects(write(root / "lvis_v1_val.json", document)).format == "LVIS"
