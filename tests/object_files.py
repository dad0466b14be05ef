"""One small set of objects, written as each tool exports it."""

import json
from urllib.parse import quote

import numpy as np
from PIL import Image

from swinkit.data.layouts.choosing import read_data
from swinkit.data.options import DataOptions

CLASSES = ["cat", "dog", "traffic light"]
# For each split and image: its width and height, and each object's class, left, top, right and bottom.
TRUTH = {
    "train": {
        "a.jpg": ((64, 48), [("cat", 4, 6, 20, 30), ("dog", 10.5, 2.25, 60, 40.75)]),
        "b café.v2.jpg": ((40, 80), [("traffic light", 0, 0, 40, 80)]),
        "empty.png": ((32, 32), []),
    },
    "val": {"c.jpg": ((50, 20), [("dog", 1, 2, 30, 15), ("cat", 25, 5, 50, 20), ("dog", 3, 3, 9, 9)])},
}


def read_objects(path, task="detect", **options):
    return read_data(path, task, DataOptions.parse(options))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text), encoding="utf-8")
    return path


def write_image(path, size, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    seed = sum(path.name.encode())
    pixels = np.random.default_rng(seed).integers(0, 255, (size[1], size[0], 3), np.uint8)
    Image.fromarray(pixels).save(path, **options)


def stem(name):
    return name.rpartition(".")[0]


def coco_document(images, ids=(1, 2, 3), prefix=""):
    id_of = dict(zip(CLASSES, ids, strict=True))
    document = {"images": [], "annotations": [], "categories": [{"id": id_of[name], "name": name} for name in CLASSES]}
    for number, (name, ((width, height), objects)) in enumerate(images.items()):
        document["images"].append({"id": 10 * number, "file_name": prefix + name, "width": width, "height": height})
        for label, left, top, right, bottom in objects:
            entry = {"id": len(document["annotations"]) + 1, "image_id": 10 * number, "category_id": id_of[label]}
            document["annotations"].append({**entry, "bbox": [left, top, right - left, bottom - top]})
    return document


def voc_text(name, size, objects, extra=""):
    text = (
        f"<annotation>\n<filename>{name}</filename>\n<size><width>{size[0]}</width><height>{size[1]}</height></size>\n"
    )
    for label, *box in objects:
        edges = "".join(f"<{tag}>{x}</{tag}>" for tag, x in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
        text += f"<object><name>{label}</name>{extra}<bndbox>{edges}</bndbox></object>\n"
    return text + "</annotation>\n"


def yolo_text(size, objects):
    text = ""
    for label, left, top, right, bottom in objects:
        values = np.array([(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]) / np.tile(size, 2)
        text += f"{CLASSES.index(label)} {' '.join(f'{value:.6f}' for value in values)}\n"
    return text


def labelme_document(name, size, objects):
    shapes = [
        {"label": label, "points": [[right, top], [left, bottom]], "group_id": None, "shape_type": "rectangle"}
        for label, left, top, right, bottom in objects
    ]
    image = {"imagePath": name, "imageData": None, "imageHeight": size[1], "imageWidth": size[0]}
    return {"version": "5.4.1", "flags": {}, "shapes": shapes, **image}


def cvat_text(subsets, shapes=""):
    """`shapes` are added to the first image."""
    text = '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version><meta><project/></meta>\n'
    for subset, images in subsets.items():
        for name, ((width, height), objects) in images.items():
            text += f'<image id="0" name="{name}" subset="{subset}" width="{width}" height="{height}">\n'
            for each in objects:
                text += '<box label="{}" occluded="0" xtl="{}" ytl="{}" xbr="{}" ybr="{}" z_order="0"/>\n'.format(*each)
            text, shapes = text + shapes + "</image>\n", ""
    return text + "</annotations>\n"


def labelstudio_result(type, value, size):
    return {"type": type, "from_name": "label", "original_width": size[0], "original_height": size[1], "value": value}


def labelstudio_tasks(images, prefix):
    tasks = []
    for name, (size, objects) in images.items():
        results = []
        for label, left, top, right, bottom in objects:
            box = 100 * np.array([left, top, right - left, bottom - top]) / np.tile(size, 2)
            value = dict(zip(("x", "y", "width", "height"), box.tolist(), strict=True))
            results.append(labelstudio_result("rectanglelabels", {**value, "rectanglelabels": [label]}, size))
        tasks.append({"id": len(tasks), "annotations": [{"result": results}], "data": {"image": prefix + quote(name)}})
    return tasks


def export(root, images, *, prefix="", names=("train", "val"), lists=None, files=(), **formats):
    """A path may hold {} for the split. `lists` is a path and the form of a line; `files` maps paths to text."""
    merged = {name: image for split in TRUTH.values() for name, image in split.items()}
    splits = dict(zip(names, TRUTH.values() if len(names) > 1 else [merged], strict=True))
    coco, voc, yolo, labelme, cvat, labelstudio = map(formats.get, ("coco", "voc", "yolo", "labelme", "cvat", "studio"))
    if cvat:
        write(root / cvat, cvat_text(splits))
    for split, entries in splits.items():
        for name, (size, objects) in entries.items():
            write_image(root / images.format(split) / name, size)
            if voc is not None:
                write(root / voc.format(split) / f"{stem(name)}.xml", voc_text(name, size, objects))
            if yolo is not None:
                write(root / yolo.format(split) / f"{stem(name)}.txt", yolo_text(size, objects))
            if labelme is not None:
                document = labelme_document(prefix.format(split) + name, size, objects)
                write(root / labelme.format(split) / f"{stem(name)}.json", document)
        if labelstudio:
            write(root / labelstudio.format(split), labelstudio_tasks(entries, prefix.format(split)))
        if coco:
            write(root / coco.format(split), coco_document(entries, prefix=prefix.format(split)))
        if lists:
            lines = [lists[1].format(split=split, name=name, stem=stem(name)) for name in entries]
            write(root / lists[0].format(split), "\n".join(lines) + "\n")
    for path, text in dict(files).items():
        write(root / path, text)
    return root


_NAMES = "\n".join(CLASSES) + "\n"
_MAPPING = "names:\n" + "".join(f"  {index}: {name}\n" for index, name in enumerate(CLASSES))
_CAPTIONS = {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"image_id": 1, "caption": "A cat."}]}
_VALID, _ONE = ("train", "valid"), ("default",)
LAYOUTS = {
    "coco": {
        "images": "{}2017",
        "coco": "annotations/instances_{}2017.json",
        "files": {"annotations/captions_val2017.json": _CAPTIONS},
    },
    "coco, plain": {"images": "images", "coco": "{}.json"},
    "coco, from Windows": {"images": "images/{}", "coco": "annotations/{}.json", "prefix": "C:\\Users\\me\\{}\\"},
    "coco, CVAT project": {
        "images": "images/{}",
        "coco": "annotations/instances_{}.json",
        "names": ("Train", "Validation"),
    },
    "coco, CVAT task": {"images": "images/{}", "coco": "annotations/instances_{}.json", "names": _ONE},
    "coco, Label Studio": {"images": "images", "coco": "result.json", "prefix": "images\\", "names": _ONE},
    "coco, Label Studio's own paths": {
        "images": "images",
        "coco": "result.json",
        "prefix": "../../label-studio/data/media/upload/3/",
        "names": _ONE,
    },
    "coco, Roboflow": {"images": "{}", "coco": "{}/_annotations.coco.json", "names": _VALID},
    "voc": {
        "images": "VOCdevkit/VOC2007/JPEGImages",
        "voc": "VOCdevkit/VOC2007/Annotations",
        "lists": ("VOCdevkit/VOC2007/ImageSets/Main/{}.txt", "{stem}"),
        "files": {
            "VOCdevkit/VOC2007/ImageSets/Main/trainval.txt": "a\nb café.v2\nempty\nc\n",
            "VOCdevkit/VOC2007/ImageSets/Main/train_val.txt": "c -1\n",
        },
    },
    "voc, CVAT task": {
        "images": "JPEGImages/shots",
        "voc": "Annotations/shots",
        "lists": ("ImageSets/Main/{}.txt", "shots/{stem}"),
        "names": _ONE,
        "files": {"labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:1,2,3::\n"},
    },
    "voc, CVAT project": {
        "images": "JPEGImages/shots",
        "voc": "Annotations/shots",
        "lists": ("ImageSets/Main/{}.txt", "shots/{stem}"),
        "names": ("Train", "Validation"),
    },
    "voc, Label Studio": {"images": "images", "voc": "Annotations", "names": _ONE},
    "voc, Roboflow": {"images": "{}", "voc": "{}", "names": _VALID},
    "voc, one folder": {"images": "", "voc": "", "names": _ONE},
    "voc, in splits": {"images": "{}/images", "voc": "{}/annotations"},
    "yolo": {
        "images": "images/{}",
        "yolo": "labels/{}",
        "files": {"pets.yaml": f"path: ../datasets/pets\ntrain: images/train\nval: images/val\ntest:\n{_MAPPING}"},
    },
    "yolo, CVAT Darknet": {
        "images": "obj_{}_data",
        "yolo": "obj_{}_data",
        "lists": ("{}.txt", "data/obj_{split}_data/{name}"),
        "names": _VALID,
        "files": {"obj.names": _NAMES, "obj.data": "classes = 3\nnames = data/obj.names\n"},
    },
    "yolo, CVAT Ultralytics": {
        "images": "images/{}",
        "yolo": "labels/{}",
        "lists": ("{}.txt", "data/images/{split}/{name}"),
        "names": ("Train", "Validation"),
        "files": {"data.yaml": f"Train: Train.txt\nValidation: Validation.txt\npath: .\n{_MAPPING}"},
    },
    "yolo, Label Studio": {
        "images": "images",
        "yolo": "labels",
        "names": _ONE,
        "files": {"classes.txt": _NAMES, "notes.json": {"categories": [{"id": 0, "name": "cat"}], "info": {}}},
    },
    "yolo, Roboflow": {
        "images": "{}/images",
        "yolo": "{}/labels",
        "names": _VALID,
        "files": {
            "data.yaml": f"train: ../train/images\nval: ../valid/images\n\nnc: 3\nnames: {CLASSES}\n",
            "README.roboflow.txt": "Pets - v1\n",
        },
    },
    "yolo, Roboflow Darknet": {
        "images": "{}",
        "yolo": "{}",
        "names": _VALID,
        "files": {"train/_darknet.labels": _NAMES},
    },
    "yolo, one folder": {"images": "", "yolo": "", "names": _ONE, "files": {"classes.txt": _NAMES}},
    "labelme": {"images": "{}", "labelme": "{}"},
    "labelme, one folder": {"images": "", "labelme": "", "names": _ONE},
    "labelme, saved apart": {"images": "photos/{}", "labelme": "json/{}", "prefix": "..\\..\\photos\\{}\\"},
    "cvat, project": {"images": "images/{}", "cvat": "annotations.xml", "names": ("Train", "Validation")},
    "cvat, task": {"images": "images", "cvat": "annotations.xml", "names": _ONE},
    "label studio, uploaded": {
        "images": "photos",
        "studio": "project-3-at-2025-01-02-10-30-1a2b3c4d.json",
        "prefix": "/data/upload/3/0c9f31ab-",
        "names": _ONE,
    },
    "label studio, local": {
        "images": "{}",
        "studio": "export.json",
        "prefix": "/data/local-files/?d=x/",
        "names": _ONE,
    },
    "label studio, a file a split": {"images": "images", "studio": "{}.json", "prefix": "s3://bucket/pets/"},
}


def contents(dataset):
    """In the form of TRUTH."""
    found = {}
    for split, samples in dataset.splits.items():
        for index, row in enumerate(samples.rows):
            objects = dataset.annotations.objects(row)
            pairs = zip(objects.labels, objects.boxes.round(3).tolist(), strict=True)
            entry = objects.size[::-1], [(dataset.classes[label], *box) for label, box in pairs]
            found.setdefault(split, {})[samples.name(index).rpartition("/")[2]] = entry
    return found
