"""One box on each of many images, in each annotation format, for listing.py. The images are train_images/aN.png."""

import json
from collections.abc import Callable
from pathlib import Path

SIZE = {"width": 12, "height": 8}


def coco(root: Path, count: int, image: Callable[[int], dict] = lambda i: {"file_name": f"a{i}.png"}) -> None:
    document = {
        "images": [{"id": i, **SIZE, **image(i)} for i in range(count)],
        "annotations": [{"id": i, "image_id": i, "category_id": 1, "bbox": [3, 2, 6, 4]} for i in range(count)],
        "categories": [{"id": 1, "name": "cell"}],
    }
    (root / "annotations.json").write_text(json.dumps(document))


def lvis(root: Path, count: int) -> None:
    classes = {"neg_category_ids": [], "not_exhaustive_category_ids": []}
    coco(root, count, lambda i: {"coco_url": f"http://images.cocodataset.org/train_images/a{i}.png", **classes})


def per_image(root: Path, count: int, suffix: str, text: str) -> None:
    for i in range(count):
        (root / f"train_images/a{i}.{suffix}").write_text(text.replace("NAME", f"a{i}.png"))


def voc(root: Path, count: int) -> None:
    box = "<bndbox><xmin>3</xmin><ymin>2</ymin><xmax>9</xmax><ymax>6</ymax></bndbox>"
    text = f"<annotation><filename>NAME</filename><object><name>cell</name>{box}</object></annotation>"
    per_image(root, count, "xml", text)


def yolo(root: Path, count: int) -> None:
    per_image(root, count, "txt", "0 0.5 0.5 0.5 0.5\n")


def labelme(root: Path, count: int) -> None:
    shape = {"label": "cell", "shape_type": "rectangle", "points": [[3, 2], [9, 6]]}
    per_image(root, count, "json", json.dumps({"shapes": [shape], "imagePath": "NAME"}))


def cvat(root: Path, count: int) -> None:
    box = '<box label="cell" xtl="3" ytl="2" xbr="9" ybr="6"/>'
    images = "".join(f'<image name="a{i}.png" width="12" height="8">{box}</image>' for i in range(count))
    (root / "annotations.xml").write_text(f"<annotations><meta/>{images}</annotations>")


def label_studio(root: Path, count: int) -> None:
    value = {"x": 25, "y": 25, "width": 50, "height": 50, "rectanglelabels": ["cell"]}
    annotations = [{"result": [{"type": "rectanglelabels", "value": value}]}]
    tasks = [{"annotations": annotations, "data": {"image": f"/data/upload/1/0c9f31ab-a{i}.png"}} for i in range(count)]
    (root / "export.json").write_text(json.dumps(tasks))


def box_table(root: Path, count: int) -> None:
    rows = "".join(f"a{i},cell,3,2,9,6\n" for i in range(count))
    (root / "train.csv").write_text("image_id,class,xmin,ymin,xmax,ymax\n" + rows)


FORMATS = {
    "COCO": coco,
    "LVIS": lvis,
    "Pascal VOC": voc,
    "YOLO": yolo,
    "LabelMe": labelme,
    "CVAT": cvat,
    "Label Studio": label_studio,
    "box table": box_table,
}
