"""What `check` shows of annotated objects."""

from typing import Any

import numpy as np
from PIL import Image

from swinkit.data.objects.annotations import ObjectDataset
from swinkit.data.objects.loading import load_example
from swinkit.data.preprocess import ImageLoader
from swinkit.data.samples import Samples
from swinkit.tasks.detect.drawing import PICTURE_SIDE, draw_objects


def describe(dataset: ObjectDataset) -> dict[str, Any]:
    """Counts of objects, where the rest of the report counts images."""
    splits = {split: _counts(dataset, samples) for split, samples in dataset.splits.items()}
    notes = [f"The annotations are in {dataset.format} format. The table counts the images that show each class."]
    for split, counts in splits.items():
        parts = [f"{counts['objects']:,} objects", f"{counts['masks']:,} with masks"]
        parts += [f"{counts[key]:,} {key} (not trained on)" for key in ("crowds", "difficult") if counts[key]]
        notes.append(f"{split}: {', '.join(parts)}; {counts['empty_images']:,} images with no object.")
    notes.append(f"Boxes with no area, which are dropped: {dataset.dropped:,}")
    notes.append(f"Boxes past the edge, which are clipped: {dataset.clipped:,}")
    totals = {"dropped_boxes": dataset.dropped, "clipped_boxes": dataset.clipped}
    notices = [notice._asdict() for notice in dataset.notices]
    unreadable = [
        {"path": samples[index], "error": dataset.unusable[samples.rows[index]]}
        for samples in dataset.splits.values()
        for index in np.flatnonzero(np.isin(samples.rows, list(dataset.unusable)))
    ]
    problems = {**totals, "notices": notices, "unreadable": unreadable}
    return {"format": dataset.format, "objects": splits, **problems, "notes": notes}


def _counts(dataset: ObjectDataset, samples: Samples) -> dict[str, Any]:
    annotations = dataset.annotations
    within = annotations.within(samples.rows)
    per_class = np.bincount(annotations.labels[within], minlength=len(dataset.classes)).tolist()
    return {
        "objects": int(within.sum()),
        "masks": int(annotations.has_mask[within].sum()),
        "crowds": int(annotations.crowd[within].sum()),
        "difficult": int(annotations.difficult[within].sum()),
        "empty_images": int((np.diff(annotations.starts)[samples.rows] == 0).sum()),
        "per_class": dict(zip(dataset.classes, per_class, strict=True)),
    }


def draw(dataset: ObjectDataset, samples: Samples, index: int, loader: ImageLoader) -> Image.Image:
    image, objects = load_example(dataset.annotations, samples, index, loader)
    texts = [
        dataset.classes[label] + " (crowd)" * crowd + " (difficult)" * difficult
        for label, crowd, difficult in zip(
            objects.labels, objects.crowd.tolist(), objects.difficult.tolist(), strict=True
        )
    ]
    masks, faint = list(map(objects.rle, range(len(objects)))), objects.crowd | objects.difficult
    picture = loader.thumbnail(image, PICTURE_SIDE)
    return draw_objects(picture, objects.boxes, objects.labels, texts, masks, faint=faint, size=objects.size)
