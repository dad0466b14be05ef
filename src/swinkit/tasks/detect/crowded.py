"""COCO's matching for images with thousands of objects."""

from collections import defaultdict
from typing import Any

import numpy as np
from pycocotools import mask
from pycocotools.cocoeval import COCOeval

from swinkit.tasks.detect.merging import overlapping_pairs

MOST_PAIRS = 10_000  # of an object and a detection, in one class and image, that pycocotools is left to compare


class CrowdedCOCOeval(COCOeval):
    """The same results. pycocotools compares every detection with every object, and this only those that touch."""

    def computeIoU(self, image: int, label: int) -> Any:
        """For a crowded image: by each detection's rank, the objects that it could match, with their IoUs."""
        if not self._is_crowded(image, label):
            return super().computeIoU(image, label)
        found, objects = self._ranked(image, label), self._gts[image, label]
        key = "segmentation" if self.params.iouType == "segm" else "bbox"
        candidates = defaultdict(list)
        for rank, index in overlapping_pairs(_bounds(found, key), _bounds(objects, key)).T.tolist():
            iou = mask.iou([found[rank][key]], [objects[index][key]], [objects[index]["iscrowd"]]).item()
            if iou >= self.params.iouThrs[0]:
                candidates[rank].append((iou, index))
        return sorted(candidates.items())

    def evaluateImg(self, image: int, label: int, areas: list[float], limit: int) -> Any:
        if not self._is_crowded(image, label):
            return super().evaluateImg(image, label, areas, limit)
        found, objects = self._ranked(image, label), self._gts[image, label]
        ignored = [bool(each["ignore"]) or not areas[0] <= each["area"] <= areas[1] for each in objects]
        thresholds = self.params.iouThrs.tolist()
        matches, matched_by = np.zeros((len(thresholds), len(found))), np.zeros((len(thresholds), len(objects)))
        is_skipped = np.tile([not areas[0] <= each["area"] <= areas[1] for each in found], (len(thresholds), 1))
        for row, threshold in enumerate(thresholds):
            for rank, candidates in self.ious[image, label]:
                free = [
                    (not ignored[index], iou, index)
                    for iou, index in candidates
                    if iou >= threshold and (objects[index]["iscrowd"] or not matched_by[row, index])
                ]
                if free:
                    index = max(free)[2]
                    matches[row, rank], matched_by[row, index] = objects[index]["id"], found[rank]["id"]
                    is_skipped[row, rank] = ignored[index]
        return {
            "image_id": image,
            "category_id": label,
            "aRng": areas,
            "maxDet": limit,
            "dtIds": [each["id"] for each in found],
            "gtIds": [each["id"] for each in objects],
            "dtMatches": matches,
            "gtMatches": matched_by,
            "dtScores": [each["score"] for each in found],
            "gtIgnore": np.array(ignored),
            "dtIgnore": is_skipped,
        }

    def _is_crowded(self, image: int, label: int) -> bool:
        return len(self._dts[image, label]) * len(self._gts[image, label]) > MOST_PAIRS

    def _ranked(self, image: int, label: int) -> list[dict[str, Any]]:
        return sorted(self._dts[image, label], key=lambda each: -each["score"])[: self.params.maxDets[-1]]


def _bounds(entries: list[dict[str, Any]], key: str) -> np.ndarray:
    """As xyxy. A mask may reach beyond its annotated box."""
    shapes = [each[key] for each in entries]
    xywh = np.array(shapes) if key == "bbox" else mask.toBbox(shapes)
    return np.c_[xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]
