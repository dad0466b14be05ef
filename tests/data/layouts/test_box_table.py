import csv
import json

import pytest
from object_files import CLASSES, TRUTH, contents, export, read_objects, write, write_image

from swinkit._errors import SwinkitError, UsageError
from swinkit.data.layouts.choosing import choose_layout

IMAGES = TRUTH["train"] | TRUTH["val"]
UNNAMED = {name: (size, [("object", *box) for _, *box in objects]) for name, (size, objects) in IMAGES.items()}


def xyxy(box, size):
    return box


def xywh(box, size):
    return [*box[:2], box[2] - box[0], box[3] - box[1]]


def centred(box, size):
    return [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2, *xywh(box, size)[2:]]


def fractions(form):
    return lambda box, size: [value / side for value, side in zip(form(box, size), size * 2, strict=True)]


def save(root, header, rows, name="labels.csv", **dialect):
    with (root / name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, **dialect).writerows([header.split(","), *rows])
    return root


def box_rows(form, images=IMAGES):
    """An image with no objects has one row, with empty cells."""
    return [
        row
        for name, (size, objects) in images.items()
        for row in [[name, label, *form(box, size)] for label, *box in objects] or [[name, *[""] * 5]]
    ]


@pytest.fixture
def root(tmp_path):
    return export(tmp_path, "images", names=("default",))


@pytest.mark.parametrize(
    ("header", "form"),
    [
        ("filename,class,xmin,ymin,xmax,ymax", xyxy),
        ("image_id,cell_type,X Min,Y Min,X Max,Y Max", xyxy),
        ("path,label,x0,y0,x1,y1", xyxy),
        ("image,name,x1,y1,x2,y2", xyxy),
        ("ImageID,LabelName,XMin,YMin,XMax,YMax", fractions(xyxy)),
        ("image_name,label_name,bbox_x,bbox_y,bbox_width,bbox_height", xywh),
        ("id,label,left,top,width,height", xywh),
        ("id,label,x,y,w,h", centred),
        ("id,label,x,y,w,h", fractions(centred)),
        ("id,label,x_center,y_center,width,height", fractions(centred)),
    ],
)
def test_a_row_for_each_box(header, form, root, caplog):
    dataset = read_objects(save(root, header, box_rows(form)), None)
    assert contents(dataset) == {"all": IMAGES} and dataset.classes == tuple(CLASSES)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        ("bbox", lambda boxes: str([xywh(box, None) for box in boxes])),
        ("BoxesString", lambda boxes: ";".join(" ".join(map(str, box)) for box in boxes) or "no_box"),
        ("annotations", lambda boxes: str([dict(zip("xywh", xywh(box, None), strict=True)) for box in boxes])),
    ],
)
def test_an_images_boxes_in_one_cell(header, cell, root):
    rows = [[name.rpartition(".")[0], *size, cell([box for _, *box in each])] for name, (size, each) in IMAGES.items()]
    save(root, f"image_id,width,height,{header}", rows)
    assert contents(read_objects(root, None)) == {"all": UNNAMED}


def test_hugging_faces_metadata(tmp_path):
    for split, images in TRUTH.items():
        lines = []
        for name, (size, objects) in images.items():
            write_image(tmp_path / split / name, size)
            listed = {"bbox": [xywh(box, size) for _, *box in objects], "categories": [each[0] for each in objects]}
            lines.append(json.dumps({"file_name": name, "objects": listed}))
        write(tmp_path / split / "metadata.jsonl", "\n".join(lines))
    assert contents(read_objects(tmp_path, None)) == TRUTH


def test_decimal_commas_and_a_column_of_splits(root):
    rows = [
        [split, name, label, *(str(value).replace(".", ",") for value in box)]
        for split, images in TRUTH.items()
        for name, label, *box in box_rows(xyxy, images)
    ]
    save(root, "split,file,class,xmin,ymin,xmax,ymax", rows, delimiter=";")
    assert contents(read_objects(root / "labels.csv", None)) == TRUTH


def test_width_and_height_may_be_the_images_or_the_boxes(root):
    for sides in (
        lambda row: IMAGES[row[0]][0],
        lambda row: (row[4] - row[2], row[5] - row[3]) if row[1] else ("", ""),
    ):
        rows = [[*row, *sides(row)] for row in box_rows(xyxy)]
        dataset = read_objects(save(root, "file,class,xmin,ymin,xmax,ymax,width,height", rows))
        assert contents(dataset) == {"all": IMAGES} and not dataset.unusable


def test_numbers_that_fit_in_two_ways_need_the_option(root):
    save(root, "image,bbox", [["a.jpg", "[2, 3, 10, 12]"], ["c.jpg", "[1, 1, 9, 9]"]])
    with pytest.raises(UsageError, match=r"--box-format xyxy .* or --box-format xywh"):
        read_objects(root)
    assert read_objects(root, box_format="xywh").annotations.boxes[0].tolist() == [2, 3, 12, 15]


def test_boxes_of_larger_images_are_refused(root):
    save(root, "file,class,xmin,ymin,xmax,ymax", box_rows(lambda box, size: [4 * value for value in box]))
    with pytest.raises(SwinkitError, match="most boxes do not lie inside"):
        read_objects(root)


@pytest.mark.parametrize("odd", [["cat", 1, 2, "?", 9], ["#N/A", 1, 2, 8, 9], ["", 1, 2, 8, 9], ["cat", 1, 2, 8, ""]])
def test_an_odd_row_adds_no_class_and_no_empty_image(odd, root, caplog):
    write_image(root / "images/odd.jpg", (20, 20))
    dataset = read_objects(save(root, "file,class,xmin,ymin,xmax,ymax", [*box_rows(xyxy), ["odd.jpg", *odd]]), None)
    assert contents(dataset) == {"all": IMAGES} and dataset.classes == tuple(CLASSES)
    assert "labels.csv, line 9" in caplog.text


def test_patients_stay_together_and_no_finding_is_no_class(root):
    rows = [[*row, "p2" if row[0] == "c.jpg" else "p1"] for row in box_rows(xyxy)]
    rows[3][1:6] = "No finding", 0, 0, 1, 1
    dataset = read_objects(save(root, "file,class,xmin,ymin,xmax,ymax,patient_id", rows))
    assert contents(dataset) == {"all": IMAGES}
    assert len(set(dataset.splits["all"].groups[:3])) == 1 != len(set(dataset.splits["all"].groups))


def test_class_folders_with_a_box_for_each_image_stay_classes(tmp_path):
    names = [f"{label}/{index}.jpg" for label in ("cat", "dog") for index in range(3)]
    for name in names:
        write_image(tmp_path / name, (20, 20))
    save(tmp_path, "file,x1,y1,x2,y2", [[name, 1, 1, 9, 9] for name in names], "boxes.csv")
    assert choose_layout(tmp_path).task == "classify"
    assert len(read_objects(tmp_path).annotations.boxes) == 6
