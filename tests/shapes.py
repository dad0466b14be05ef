"""Made-up pictures of coloured shapes with COCO annotations, and tiny detectors, for the tests of detection."""

import json

import numpy as np
import torch
from PIL import Image

import swinkit
from swinkit.data.objects import rle
from swinkit.data.objects.annotations import Objects
from swinkit.models import SwinConfig, build

# Neither the ids nor the names are in order, and the ids start at 0 and have gaps.
CATEGORIES = {"red": 7, "green": 0, "blue": 3}


def draw_shapes(rng, size, names=tuple(CATEGORIES)):
    """A dark picture with a lopsided shape in each half, and each one's class and mask."""
    pixels, shapes = rng.integers(0, 40, (*size, 3), np.uint8), []
    for half in range(2):
        name, mask = names[rng.integers(len(names))], np.zeros(size, np.uint8)
        rows, columns = rng.integers(size[0] // 3, size[0] // 2), rng.integers(size[1] // 3, size[1] // 2)
        top, left = rng.integers(size[0] - rows), half * (size[1] // 2) + rng.integers(size[1] // 2 - columns)
        mask[top : top + rows, left : left + columns] = 1
        mask[top : top + rows // 2, left : left + columns // 3] = 0
        pixels[mask > 0, list(CATEGORIES).index(name)] = 255
        shapes.append((name, mask))
    return pixels, shapes


def write_coco(root, *, masks=True, sizes=((48, 64), (64, 48)), names=tuple(CATEGORIES), **splits):
    """`train=6` gives that split six images, of each size in turn."""
    rng = np.random.default_rng(0)
    (root / "annotations").mkdir(parents=True)
    for split, count in splits.items():
        (root / split).mkdir()
        images, annotations = [], []
        for index in range(count):
            size, image = sizes[index % len(sizes)], {"id": 900 - 7 * index, "file_name": f"{split}{index}.png"}
            pixels, shapes = draw_shapes(rng, size, names)
            Image.fromarray(pixels).save(root / split / image["file_name"])
            images.append(image | {"height": size[0], "width": size[1]})
            for name, mask in shapes:
                left, top, right, bottom = box_of(mask)
                entry = {"id": len(annotations) + 1, "image_id": image["id"], "category_id": CATEGORIES[name]}
                entry |= {"bbox": [left, top, right - left, bottom - top], "area": int(mask.sum()), "iscrowd": 0}
                annotations.append(entry | ({"segmentation": rle.encode(mask)} if masks else {}))
        categories = [{"id": CATEGORIES[name], "name": name} for name in names]
        content = {"images": images, "annotations": annotations, "categories": categories}
        annotation_file(root, split).write_text(json.dumps(content))
    return root


def annotation_file(root, split):
    return root / "annotations" / f"instances_{split}.json"


def edit_coco(root, split, change):
    content = json.loads(annotation_file(root, split).read_text())
    change(content)
    annotation_file(root, split).write_text(json.dumps(content))


def box_of(mask):
    rows, columns = np.nonzero(np.asarray(mask))
    return [int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1]


def objects_of(size, boxes, labels=None, *, masks=None, crowd=(), difficult=()):
    """`masks` has an array or None for each box. `crowd` and `difficult` are indices."""
    boxes = np.array(boxes, float).reshape(-1, 4)
    packed = [b"" if m is None else rle.pack_runs(rle.encode(m)["counts"], size) for m in masks or [None] * len(boxes)]
    ends, indices = np.cumsum([0, *map(len, packed)]), np.arange(len(boxes))
    return Objects(
        boxes=boxes,
        labels=np.zeros(len(boxes), int) if labels is None else np.array(labels, int),
        areas=(boxes[:, 2:] - boxes[:, :2]).prod(1),
        crowd=np.isin(indices, crowd),
        difficult=np.isin(indices, difficult),
        mask_spans=np.c_[ends[:-1], ends[1:]],
        packed=b"".join(packed),
        size=size,
    )


def save_backbone(folder):
    """Save a small classifier for tests to use as their pretrained backbone."""
    torch.manual_seed(1)
    config = SwinConfig(
        width=8, depths=(1, 1, 1), heads=(1, 1, 2), window=(4, 4, 4), image_size=(64, 64), num_classes=3
    )
    swinkit.save(build(config), folder)
    return folder
