"""Tiled detection on a mosaic of a data set's validation images, beside scoring them one by one and SAHI's merging.

`python benchmarks/mosaic.py bccd/ --model runs/cells`. The images must all have one size. Every way of merging is given
the same detections of the same tiles, and pycocotools scores them all.
"""

import argparse
import json
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image

import swinkit
from swinkit.data.layouts.choosing import read_data
from swinkit.models.heads.detection.detector import MIN_SCORE
from swinkit.tasks.detect.inference import Detections
from swinkit.tasks.detect.merging import Pieces, demote_parts, merge, without_slivers
from swinkit.tasks.detect.metrics import score
from swinkit.tasks.detect.tiles import rows_of_pieces

MARGIN = 101  # grey pixels at the top and left, so that no tile starts where an image does
SAHI = [("GREEDYNMM", "IOS"), ("GREEDYNMM", "IOU"), ("NMS", "IOS"), ("NMS", "IOU")]  # the first is its default


def write_mosaic(data: str, folder: Path) -> Path:
    """mosaic.png, and the COCO file of its objects."""
    dataset = read_data(data, "detect")
    samples, annotations = dataset.splits["val"], dataset.annotations
    height, width = annotations.sizes[samples.rows[0]].tolist()
    columns = math.ceil(math.sqrt(len(samples)))
    mosaic = Image.new("RGB", (MARGIN + columns * width, MARGIN + math.ceil(len(samples) / columns) * height), "silver")
    entries = []
    for index, (path, row) in enumerate(zip(samples, samples.rows, strict=True)):
        corner = MARGIN + index % columns * width, MARGIN + index // columns * height
        mosaic.paste(Image.open(path), corner)
        objects = annotations.objects(row)
        for box, label, ignored in zip(objects.boxes, objects.labels, objects.crowd | objects.difficult, strict=True):
            bbox = [*(box[:2] + corner).tolist(), *(box[2:] - box[:2]).tolist()]
            entry = {"image_id": 1, "category_id": int(label), "bbox": bbox, "iscrowd": int(ignored)}
            entries.append(entry | {"id": len(entries) + 1})
    mosaic.save(folder / "mosaic.png", compress_level=1)
    content = {
        "images": [{"id": 1, "file_name": "mosaic.png", "height": mosaic.height, "width": mosaic.width}],
        "categories": [{"id": index, "name": name} for index, name in enumerate(dataset.classes)],
        "annotations": entries,
    }
    (folder / "val.json").write_text(json.dumps(content))
    return folder / "val.json"


@contextmanager
def recorded_tiles() -> Iterator[list[tuple[Pieces, np.ndarray]]]:
    """The detections of each tile that runs inside the block, before they are merged."""
    recorded = []

    def record(*arguments: Any) -> Iterator[Any]:
        for next_top, row in rows_of_pieces(*arguments):
            recorded.extend(row)
            yield next_top, row

    with mock.patch("swinkit.tasks.detect.tiles.rows_of_pieces", record):
        yield recorded


def merged_by_swinkit(tiles: list[tuple[Pieces, np.ndarray]]) -> np.ndarray:
    """Rows of a box, a score and a label."""
    objects, _ = merge(Pieces.joined(*(without_slivers(*tile) for tile in tiles)), MIN_SCORE)
    found = demote_parts(as_detections(np.array([[*each.box, each.score, each.label] for each in objects]), (0, 0)))
    return np.c_[found.boxes, found.scores, found.labels][found.scores >= MIN_SCORE]


def as_detections(rows: np.ndarray, size: tuple[int, int], factor: float = 1) -> Detections:
    rows = rows[np.argsort(-rows[:, 4])]
    return Detections(size, rows[:, :4] / factor, rows[:, 4], rows[:, 5].astype(int))


def merged_by_sahi(tiles: list[tuple[Pieces, np.ndarray]], kind: str, metric: str, min_score: float) -> np.ndarray:
    from sahi.postprocess.combine import GreedyNMMPostprocess, NMSPostprocess
    from sahi.prediction import ObjectPrediction

    pieces = Pieces.joined(*(pieces for pieces, _ in tiles))
    found = [
        ObjectPrediction(bbox=box.tolist(), category_id=int(label), category_name=str(label), score=float(value))
        for box, value, label, *_ in zip(*pieces.select(pieces.scores >= min_score), strict=True)
    ]
    postprocess = {"GREEDYNMM": GreedyNMMPostprocess, "NMS": NMSPostprocess}[kind]
    merged = postprocess(match_threshold=0.5, match_metric=metric, class_agnostic=False)(found)
    return np.array([[*each.bbox.to_xyxy(), each.score.value, each.category.id] for each in merged])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", required=True)
    arguments = parser.parse_args()
    model = swinkit.load(arguments.model)
    print("| Way | AP50 | AP | Objects that score 0.5 |\n|---|---|---|---|")

    def show(name: str, figures: dict, count: int) -> None:
        print(f"| {name} | {figures['box_ap50']:.3f} | {figures['box_ap']:.3f} | {count:,} |", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        file, results = write_mosaic(arguments.data, Path(folder)), Path(folder, "results.json")
        for name, data in ("the images one by one", arguments.data), ("the mosaic, by `eval` with no option", file):
            with recorded_tiles() as tiles:
                figures = swinkit.evaluate(model, data, out=results, overwrite=True)
            show(name, figures, sum(entry["score"] >= 0.5 for entry in json.loads(results.read_text())))
        dataset = read_data(file, "detect")
    truth, factor = dataset.annotations.objects(0), model.preprocessing.scale.factor
    ways = {"the tiles alone, by swinkit's merging": partial(merged_by_swinkit, tiles)}
    for kind, metric in SAHI:
        ways[f"SAHI's {kind} by {metric}"] = partial(merged_by_sahi, tiles, kind, metric, MIN_SCORE)
    ways["SAHI's GREEDYNMM by IOS, from its default score of 0.3"] = partial(merged_by_sahi, tiles, *SAHI[0], 0.3)
    for name, way in ways.items():
        found = as_detections(way(), truth.size, factor)
        show(name, score([truth], [found], dataset.classes).figures, (found.scores >= 0.5).sum())
    print(f"\n{len(truth):,} objects in {truth.size[1]:,} x {truth.size[0]:,} pixels, and {len(tiles)} tiles")


if __name__ == "__main__":
    with torch.no_grad():
        main()
