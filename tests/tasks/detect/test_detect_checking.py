import numpy as np
from object_files import LAYOUTS, TRUTH, coco_document, export, write, write_image
from PIL import Image

import swinkit
from swinkit.tasks.drawing import colour_of


def test_the_report_counts_objects_and_draws_them(tmp_path):
    root, document = export(tmp_path / "data", **LAYOUTS["coco, plain"]), coco_document(TRUTH["train"])
    first, second, _ = document["annotations"]
    second.update(iscrowd=1, segmentation=[[11, 3, 60, 3, 60, 40]])
    document["annotations"] += [{**first, "bbox": [1, 1, 0, 0]}, {**first, "image_id": 10, "bbox": [30, 9, 30, 9]}]
    write(root / "train.json", document)
    report = swinkit.check(root, out=tmp_path / "out")
    assert (report["task"], report["format"]) == ("detect", "COCO")
    assert (report["dropped_boxes"], report["clipped_boxes"]) == (1, 1)
    assert report["objects"]["train"] == {
        "objects": 4,
        "masks": 1,
        "crowds": 1,
        "difficult": 0,
        "empty_images": 1,
        "per_class": {"cat": 2, "dog": 1, "traffic light": 1},
    }
    picture = np.asarray(Image.open(tmp_path / "out/val/01-c.png"))  # 8 times its size
    assert tuple(picture[100, 25 * 8]) == colour_of(0)
    assert tuple(picture[100, 1 * 8]) == colour_of(1)


def test_images_that_do_not_fit_their_annotations_are_listed(tmp_path):
    root = export(tmp_path / "data", **LAYOUTS["coco, plain"])
    write_image(root / "images/a.jpg", (32, 24))
    (root / "images/empty.png").unlink()
    report = swinkit.check(root, out=tmp_path / "out")
    errors = {row["path"].rpartition("/")[2]: row["error"] for row in report["unreadable"]}
    assert len(report["unreadable"]) == 2
    assert errors["a.jpg"] == "it is 32 x 24 pixels, but was annotated at 64 x 48"
    assert "No such file" in errors["empty.png"]
    assert report["splits"]["train"]["images"] == 1
