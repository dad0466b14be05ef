"""Average precision of boxes and masks, by pycocotools."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pycocotools.mask import frPyObjects

from swinkit.data.objects import rle
from swinkit.data.objects.annotations import Objects
from swinkit.tasks.detect.crowded import CrowdedCOCOeval
from swinkit.tasks.detect.inference import Detections

COCO_LIMIT = 100  # detections that count, of one class in one image
_FIGURES = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large", "recall")


class Matches(NamedTuple):
    """One image's detections and objects, matched by their boxes at an IoU of 0.5."""

    right: np.ndarray  # for each detection
    wrong: np.ndarray  # one that is ignored is neither
    found_at: np.ndarray  # for each object, the score of its match: -1 if it has none, and infinite if it is ignored


@dataclass(frozen=True)
class Scores:
    figures: dict[str, Any]  # box_ap, mask_ap50 and so on, and per_class. None where the data does not define one.
    curves: dict[str, np.ndarray]  # for box and perhaps mask: precision at (10 IoUs, 101 recalls, classes), or -1
    matches: list[Matches]
    evaluations: dict[str, COCOeval]  # of box and perhaps mask


def score(truth: Sequence[Objects], found: Sequence[Detections], classes: Sequence[str]) -> Scores:
    """Both give one entry an image, and number the classes alike.

    Crowds and difficult objects are ignored, and so, for masks, is the box of an object that has no mask.
    """
    counts = np.array([np.bincount(o.labels[~(o.crowd | o.difficult)], minlength=len(classes)) for o in truth])
    # Where an image holds more than COCO's limit, that would put a ceiling on the score.
    limit = COCO_LIMIT if counts.max() <= COCO_LIMIT else max(COCO_LIMIT, *(len(each) for each in found))
    evaluations = {"box": _evaluate(truth, found, len(classes), limit, masks=False)}
    if found[0].masks is not None and any(objects.has_mask.any() for objects in truth):
        evaluations["mask"] = _evaluate(truth, found, len(classes), limit, masks=True)

    def figures(which: int | slice, names: Sequence[str]) -> dict[str, float | None]:
        known = {kind: _summary(evaluation, which) for kind, evaluation in evaluations.items()}
        return {f"{kind}_{name}": known.get(kind, {}).get(name) for kind in ("box", "mask") for name in names}

    per_class = {
        name: {"objects": int(counts[:, index].sum()), **figures(index, ("ap", "ap50", "recall"))}
        for index, name in enumerate(classes)
    }
    curves = {kind: evaluation.eval["precision"][..., 0, 0] for kind, evaluation in evaluations.items()}
    matches = _matches(evaluations["box"], truth, found)
    return Scores({**figures(slice(None), _FIGURES), "per_class": per_class}, curves, matches, evaluations)


def best_threshold(found: Sequence[Detections], matches: Sequence[Matches]) -> float:
    """The least score to keep for the highest F1, or 0.5 if no detection is right."""
    scores = np.concatenate([each.scores for each in found])
    right, wrong, found_at = map(np.concatenate, zip(*matches, strict=True))
    if not right.any():
        return 0.5
    order = np.argsort(-scores, kind="stable")
    half_f1 = right[order].cumsum() / ((right | wrong)[order].cumsum() + np.isfinite(found_at).sum())
    return float(scores[order[half_f1.argmax()]])


def coco_results(found: Detections, image_id: Any, category_ids: Sequence[Any]) -> list[dict[str, Any]]:
    """One image's entries in a COCO results file. `category_ids` has one id for each detection."""
    entries = [
        {"image_id": image_id, "category_id": category, "bbox": box, "score": value}
        for category, box, value in zip(category_ids, _xywh(found.boxes), found.scores.tolist(), strict=True)
    ]
    for entry, mask in zip(entries, found.masks or (), strict=False):
        entry["segmentation"] = mask
    return entries


def _evaluate(truth: Sequence[Objects], found: Sequence[Detections], classes: int, limit: int, masks: bool) -> COCOeval:
    objects = [entry for image, each in enumerate(truth) for entry in _coco_objects(each, image, masks)]
    objects += [region for image, each in enumerate(truth) for region in _unchecked(each, found[image], image)]
    results = [entry for image, each in enumerate(found) for entry in coco_results(each, image, each.labels.tolist())]
    for entry in results:
        entry["area"] = rle.area_of(entry["segmentation"]) if masks else entry["bbox"][2] * entry["bbox"][3]
    images = [{"id": image, "height": each.size[0], "width": each.size[1]} for image, each in enumerate(truth)]

    def indexed(entries: list[dict[str, Any]]) -> COCO:
        """Built directly, since `loadRes` fails on an empty list. Ids start at 1, since 0 means "no match"."""
        coco = COCO()
        annotations = [entry | {"id": number} for number, entry in enumerate(entries, 1)]
        categories = [{"id": index} for index in range(classes)]
        coco.dataset = {"images": images, "annotations": annotations, "categories": categories}
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = CrowdedCOCOeval(indexed(objects), indexed(results), "segm" if masks else "bbox")
        evaluation.params.maxDets = [limit]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation


def _coco_objects(objects: Objects, image: int, masks: bool) -> list[dict[str, Any]]:
    ignored = objects.crowd | objects.difficult | (masks & ~objects.has_mask)
    entries = [
        {"image_id": image, "category_id": label, "bbox": box, "area": area, "iscrowd": int(ignore)}
        for label, box, area, ignore in zip(
            objects.labels.tolist(), _xywh(objects.boxes), objects.areas.tolist(), ignored.tolist(), strict=True
        )
    ]
    for index, entry in enumerate(entries if masks else ()):
        entry["segmentation"] = objects.rle(index) or frPyObjects(np.array([entry["bbox"]]), *objects.size)[0]
    return entries


def _unchecked(objects: Objects, found: Detections, image: int) -> list[dict[str, Any]]:
    """As in LVIS, a class that is not fully annotated in an image has no false positives there: a crowd covers it."""
    if objects.complete is None:
        return []
    height, width = objects.size
    whole = {"bbox": [0, 0, width, height], "segmentation": {"size": [height, width], "counts": [0, height * width]}}
    labels = sorted(set(found.labels.tolist()) - set(objects.complete))
    return [{"image_id": image, "category_id": label, **whole, "area": 0, "iscrowd": 1} for label in labels]


def _xywh(boxes: np.ndarray) -> list[list[float]]:
    boxes = boxes.astype(np.float64)
    return np.c_[boxes[:, :2], boxes[:, 2:] - boxes[:, :2]].round(3).tolist()


def _summary(evaluation: COCOeval, classes: int | slice) -> dict[str, float | None]:
    precision = evaluation.eval["precision"][:, :, classes, :, 0]  # (IoUs, recalls, ..., sizes of object)
    recall = evaluation.eval["recall"][:, classes, 0, 0]
    parts = (precision[..., 0], precision[0, ..., 0], precision[5, ..., 0], *np.moveaxis(precision, -1, 0)[1:], recall)
    return {
        name: float(part[part >= 0].mean()) if (part >= 0).any() else None
        for name, part in zip(_FIGURES, parts, strict=True)
    }


def _matches(evaluation: COCOeval, truth: Sequence[Objects], found: Sequence[Detections]) -> list[Matches]:
    # These are indexed by COCO id, so their first entry stands for "no match".
    scores = np.concatenate([[-1], *(each.scores for each in found)])
    right, wrong = np.zeros((2, len(scores)), bool)
    found_at = np.full(1 + len(evaluation.cocoGt.anns), np.inf)
    for entry in evaluation.evalImgs:
        if entry and entry["aRng"] == evaluation.params.areaRng[0]:  # objects of any size
            counted, matched = ~entry["dtIgnore"][0], entry["dtMatches"][0] > 0
            right[entry["dtIds"]], wrong[entry["dtIds"]] = counted & matched, counted & ~matched
            found_at[entry["gtIds"]] = np.where(entry["gtIgnore"], np.inf, scores[entry["gtMatches"][0].astype(int)])

    def by_image(values: np.ndarray, images: Sequence[Objects | Detections]) -> list[np.ndarray]:
        return np.split(values[1:], np.cumsum(list(map(len, images))))[:-1]

    return list(map(Matches, by_image(right, found), by_image(wrong, found), by_image(found_at, truth)))
