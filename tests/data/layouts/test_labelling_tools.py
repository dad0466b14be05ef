import base64
import copy
import io
import json
import random

import numpy as np
import pytest
from object_files import (
    LAYOUTS,
    TRUTH,
    contents,
    cvat_text,
    export,
    labelme_document,
    labelstudio_result,
    labelstudio_tasks,
    read_objects,
    write,
    write_image,
)
from PIL import Image

from swinkit._errors import SwinkitError
from swinkit.data.layouts.choosing import choose_layout
from swinkit.data.objects import brush

SIZE = 64, 48
BLOB = np.random.default_rng(0).random((7, 9)) < 0.6
SQUARES = [[2, 2], [12, 2], [12, 8], [2, 8]], [[30, 30], [40, 30], [40, 40], [30, 40]]


def canvas(*boxes, blob_at=None):
    mask = np.zeros(SIZE[::-1], bool)
    for left, top, right, bottom in boxes:
        mask[top:bottom, left:right] = True
    if blob_at:
        mask[blob_at[1] : blob_at[1] + 7, blob_at[0] : blob_at[0] + 9] = BLOB
    return mask


@pytest.fixture
def read(tmp_path):
    """The objects on a.jpg, given the file that describes it."""
    write_image(tmp_path / "a.jpg", SIZE)

    def read(name, document):
        write(tmp_path / name, document)
        return read_objects(tmp_path).annotations.objects(0)

    return read


def shape(type, points, label="cat", **more):
    return {"label": label, "shape_type": type, "points": points, **more}


def labelme(*shapes):
    return "a.json", labelme_document("a.jpg", SIZE, []) | {"shapes": list(shapes)}


def png(mask):
    Image.fromarray(mask).save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def cvat(shapes):
    return "annotations.xml", cvat_text({"default": {"a.jpg": (SIZE, [])}}, shapes)


def studio(*results):
    return "export.json", [{"annotations": [{"result": list(results)}], "data": {"image": "/data/upload/1/a.jpg"}}]


def region(kind, **value):
    return labelstudio_result(f"{kind}labels", {**value, f"{kind}labels": ["cat"]}, SIZE)


def percent(points):
    return (100 * np.array(points) / SIZE).tolist()


def cvat_polygon(points, more=""):
    return f'<polygon label="cat" points="{";".join(f"{x},{y}" for x, y in points)}" {more}/>'


def cvat_runs(mask):
    edges = np.flatnonzero(np.diff(np.r_[False, mask.ravel(), ~mask[-1, -1]]))
    return ", ".join(map(str, np.diff(edges, prepend=0)))


@pytest.mark.parametrize(
    "file",
    [
        labelme(shape("polygon", SQUARES[0])),
        labelme({"label": "cat", "points": SQUARES[0]}),
        cvat(cvat_polygon(SQUARES[0])),
        studio(region("polygon", points=percent(SQUARES[0]))),
    ],
)
def test_polygons(file, read):
    objects = read(*file)
    assert objects.boxes.tolist() == [pytest.approx([2, 2, 12, 8])]
    assert np.array_equal(objects.masks(), [canvas((2, 2, 12, 8))])


@pytest.mark.parametrize("corner", [(0, 0), (20, 13), (55, 41)])
@pytest.mark.parametrize("tool", ["labelme", "cvat", "studio"])
def test_painted_masks(tool, corner, read):
    (x, y), expected = corner, canvas(blob_at=corner)
    files = {
        "labelme": labelme(shape("mask", [[x, y], [x + 8, y + 6]], mask=png(BLOB))),
        "cvat": cvat(f'<mask label="cat" rle="{cvat_runs(BLOB)}" left="{x}" top="{y}" width="9" height="7"/>'),
        "studio": studio(region("brush", format="rle", rle=brush.encode(expected))),
    }
    objects = read(*files[tool])
    assert np.array_equal(objects.masks(), [expected])
    assert objects.boxes.tolist() == [[x, y, x + 9, y + 7]]


@pytest.mark.parametrize(
    ("file", "radii"),
    [
        (labelme(shape("circle", [[32, 24], [38, 32]])), (10, 10)),
        (cvat('<ellipse label="cat" cx="32" cy="24" rx="8" ry="20" rotation="90"/>'), (20, 8)),
        (studio(region("ellipse", x=50, y=50, radiusX=25, radiusY=25, rotation=0)), (16, 12)),
    ],
)
def test_circles_and_ellipses(file, radii, read):
    objects, (rows, columns) = read(*file), np.indices(SIZE[::-1]) + 0.5
    expected = np.hypot((columns - 32) / radii[0], (rows - 24) / radii[1]) < 1
    assert objects.boxes.tolist() == [pytest.approx([32 - radii[0], 24 - radii[1], 32 + radii[0], 24 + radii[1]])]
    assert (objects.masks()[0] != expected).sum() < 0.05 * expected.sum()


@pytest.mark.parametrize(
    "file",
    [
        labelme(shape("rectangle", [[20, 12], [32, 12], [32, 28], [20, 28]])),
        cvat('<box label="cat" xtl="18" ytl="14" xbr="34" ybr="26" rotation="90"/>'),
        studio(region("rectangle", x=50, y=25, width=25, height=25, rotation=90)),
        studio(region("rectangle", x=50, y=25, width=-18.75, height=100 / 3)),
    ],
)
def test_turned_boxes(file, read, caplog):
    objects = read(*file)
    assert objects.boxes.tolist() == [pytest.approx([20, 12, 32, 28])]
    assert not objects.has_mask.any() and not caplog.text


@pytest.mark.parametrize(
    "file",
    [
        labelme(
            *(shape("polygon", points, group_id=0) for points in SQUARES),
            shape("rectangle", [[2, 2], [40, 40]], group_id=0),
            shape("polygon", SQUARES[0], group_id=None),
        ),
        cvat("".join(cvat_polygon(points, 'group_id="4"') for points in SQUARES) + cvat_polygon(SQUARES[0])),
    ],
)
def test_the_parts_of_a_group_are_one_object(file, read):
    objects = read(*file)
    assert np.array_equal(objects.masks(), [canvas((2, 2, 12, 8), (30, 30, 40, 40)), canvas((2, 2, 12, 8))])
    assert objects.boxes.tolist() == [[2, 2, 40, 40], [2, 2, 12, 8]]


@pytest.mark.parametrize(
    "file",
    [
        labelme(shape("point", [[1, 1]], "nose"), shape("polygon", SQUARES[0])),
        cvat('<tag label="day"/><points label="nose" points="1,1"/>' + cvat_polygon(SQUARES[0])),
        studio(region("keypoint", x=1, y=1, width=0.3), region("polygon", points=percent(SQUARES[0]))),
    ],
)
def test_what_has_no_area_is_named_and_adds_no_class(file, read, tmp_path, caplog):
    assert len(read(*file)) == 1
    assert read_objects(tmp_path).classes == ("cat",) and "are not read" in caplog.text


def test_labelme_files_in_folders_that_are_no_classes(tmp_path):
    for index in range(6):
        write_image(tmp_path / f"batch{index % 2}/{index}.jpg", SIZE)
        write(tmp_path / f"batch{index % 2}/{index}.json", labelme(shape("polygon", SQUARES[0]))[1])
    dataset = read_objects(tmp_path, None)
    assert (dataset.classes, len(dataset.annotations.labels)) == (("cat",), 6)


def test_one_labelme_file_does_not_change_the_task_of_class_folders(tmp_path):
    for index in range(6):
        write_image(tmp_path / f"{['cat', 'dog'][index % 2]}/{index}.jpg", SIZE)
    write(tmp_path / "cat/0.json", labelme(shape("polygon", SQUARES[0]))[1])
    reading = choose_layout(tmp_path)
    assert reading.task == "classify" and "LabelMe" in reading.unused[0]


def test_a_cut_off_labelme_file_leaves_out_its_image_alone(tmp_path, caplog):
    path = export(tmp_path, **LAYOUTS["labelme"]) / "train/a.json"
    path.write_text(path.read_text()[:90])
    assert list(contents(read_objects(tmp_path))["train"]) == ["b café.v2.jpg", "empty.png"]
    assert "a.json: it is not valid JSON, or is cut off" in caplog.text


@pytest.mark.parametrize("name", ["cvat, task", "label studio, uploaded"])
def test_a_cut_off_export_is_refused(name, tmp_path):
    path = next(export(tmp_path, **LAYOUTS[name]).glob("*.*"))
    path.write_bytes(path.read_bytes()[:-30])
    for data in tmp_path, path:
        with pytest.raises(SwinkitError, match=f"{path.name}: it is not valid .*, or is cut off"):
            read_objects(data)


def test_cvat_tasks_side_by_side_keep_their_own_images(tmp_path):
    for task, (name, image) in zip(("day", "night"), TRUTH["train"].items(), strict=False):
        write_image(tmp_path / task / "images/frame.jpg", image[0])
        write(tmp_path / task / "annotations.xml", cvat_text({"default": {"frame.jpg": TRUTH["train"][name]}}))
    dataset = read_objects(tmp_path)
    assert list(map(dataset.splits["all"].name, (0, 1))) == ["day/images/frame.jpg", "night/images/frame.jpg"]
    assert dataset.annotations.starts.tolist() == [0, 2, 3] and not dataset.unusable


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<annotations><meta/><track id="0"><box frame="0"/></track></annotations>', "CVAT for images"),
        ('<!DOCTYPE a [<!ENTITY x "a">]><annotations><image name="&x;.jpg"><box /></image></annotations>', "entity"),
    ],
)
def test_cvat_files_that_are_refused(text, message, read):
    with pytest.raises(SwinkitError, match=message):
        read("annotations.xml", text)


def box_at(x):
    return [region("rectangle", x=x / 0.64, y=0, width=10, height=10)]


@pytest.mark.parametrize(
    "task",
    [
        {
            "annotations": [
                {"result": box_at(7), "updated_at": "2025-02"},
                {"result": box_at(1), "updated_at": "2025-01"},
            ]
        },
        {"annotations": [{"result": box_at(7), "ground_truth": True}, {"result": box_at(1), "updated_at": "2025"}]},
        {"annotations": [{"result": box_at(7)}, {"result": box_at(1), "was_cancelled": True}]},
        {"annotations": [{"result": box_at(7)}], "predictions": [{"result": box_at(1)}]},
        {"completions": [{"result": box_at(7)}]},
    ],
)
def test_which_of_label_studios_annotations_is_read(task, read):
    assert read("export.json", [{"data": {"photo": "a.jpg"}, **task}]).boxes[:, 0].tolist() == [7]


def test_label_studios_unannotated_tasks_are_not_empty_images(tmp_path):
    export(tmp_path, **LAYOUTS["label studio, local"])
    tasks = labelstudio_tasks(TRUTH["train"] | TRUTH["val"], "")
    tasks[0]["predictions"] = tasks[0].pop("annotations")
    tasks[1]["annotations"] = []
    assert list(contents(read_objects(write(tmp_path / "export.json", tasks)))["all"]) == ["empty.png", "c.jpg"]


def test_label_studios_minimal_form(read):
    task = {"image": "a.jpg", "label": [each["value"] for each in box_at(7) + box_at(9)], "annotation_id": 1}
    assert read("export.json", [task]).boxes[:, 0].tolist() == [7, 9]


def test_label_studios_label_as_a_result_of_its_own(read, tmp_path):
    box = {"x": 0, "y": 0, "width": 50, "height": 50}
    parts = ("rectangle", box), ("labels", {**box, "labels": ["sign"]}), ("textarea", {**box, "text": ["STOP"]})
    objects = read(*studio(*({"id": "a1", **labelstudio_result(type, value, SIZE)} for type, value in parts)))
    assert objects.boxes.tolist() == [[0, 0, 32, 24]] and read_objects(tmp_path).classes == ("sign",)


def test_label_studios_upload_of_an_image_that_was_since_resized(tmp_path):
    write_image(tmp_path / "my cat (1).jpg", (32, 24))
    tasks = labelstudio_tasks({"my_cat_1.jpg": (SIZE, [("cat", 4, 6, 20, 30)])}, "/data/upload/1/0c9f31ab-")
    dataset = read_objects(write(tmp_path / "export.json", tasks))
    assert contents(dataset) == {"all": {"my cat (1).jpg": ((32, 24), [("cat", 2, 3, 10, 15)])}}


@pytest.mark.parametrize(
    "file",
    [
        labelme(shape("polygon", SQUARES[0], group_id=1), shape("mask", [[1, 1], [9, 7]], mask=png(BLOB), group_id=1)),
        studio(region("polygon", points=SQUARES[0]), region("ellipse", x=5, y=5, radiusX=2, radiusY=2), *box_at(3)),
    ],
)
def test_any_value_anywhere_loads_or_is_refused_clearly(file, read):
    values = [None, True, -1, 0, 0.5, 1e308, 10**400, "", "x", "\0", "\ud800", [], [[]], [[1], 2], {}, {"a": 1}]
    (name, document), rng, loaded = file, random.Random(0), 0
    for _ in range(150):
        parent = broken = copy.deepcopy(document)
        while True:
            key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if not parent[key] or not isinstance(parent[key], dict | list) or rng.random() < 0.15:
                break
            parent = parent[key]
        parent[key] = rng.choice(values)
        try:
            objects = read(name, json.dumps(broken))
        except SwinkitError:
            continue
        assert objects.masks().shape == (len(objects), *objects.size) and np.isfinite(objects.boxes).all()
        loaded += 1
    assert loaded > 30


def test_a_cvat_file_that_labelformat_wrote(tmp_path):
    from labelformat.formats import COCOObjectDetectionInput, CVATObjectDetectionOutput

    source = export(tmp_path, **LAYOUTS["coco, Label Studio"] | {"prefix": ""}) / "result.json"
    CVATObjectDetectionOutput(tmp_path, "task").save(COCOObjectDetectionInput(source))
    assert contents(read_objects(tmp_path / "annotations.xml")) == contents(read_objects(source))


@pytest.mark.slow
def test_shapes_as_label_studios_sdk_makes_them(read):
    from label_studio_sdk.converter.brush import mask2rle
    from label_studio_sdk.converter.utils import convert_annotation_to_yolo_obb

    turned, mask = {"x": 40, "y": 30, "width": 30, "height": 20, "rotation": 37}, canvas(blob_at=(20, 13))
    objects = read(*studio(region("rectangle", **turned), region("brush", rle=mask2rle(255 * mask.astype(np.uint8)))))
    corners = convert_annotation_to_yolo_obb({**turned, "original_width": 64, "original_height": 48}, normalize=False)
    assert objects.boxes[0].tolist() == pytest.approx([*np.min(corners, 0), *np.max(corners, 0)])
    assert np.array_equal(objects.masks()[1], mask)
