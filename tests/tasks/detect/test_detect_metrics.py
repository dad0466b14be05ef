from itertools import compress

import numpy as np
import pytest
from shapes import objects_of

from swinkit.data.objects import rle
from swinkit.tasks.detect.inference import Detections
from swinkit.tasks.detect.intervals import detection_intervals
from swinkit.tasks.detect.metrics import best_threshold, score
from swinkit.tasks.intervals import intervals_of

SIZE = (200, 300)
A, B, ELSEWHERE = [10, 10, 50, 50], [100, 100, 200, 200], [250, 0, 290, 30]


def filled(box):
    mask = np.zeros(SIZE, np.uint8)
    mask[box[1] : box[3], box[0] : box[2]] = 1
    return mask


def found(boxes, scores=None, labels=None, masks=None):
    scores = np.linspace(0.9, 0.6, len(boxes)) if scores is None else np.array(scores)
    labels = np.zeros(len(boxes), int) if labels is None else np.array(labels)
    masks = None if masks is None else [rle.encode(filled(box)) for box in masks]
    return Detections(SIZE, np.array(boxes, np.float32).reshape(-1, 4), scores, labels, masks)


def test_scores_match_a_worked_example(capsys):
    truth = [objects_of(SIZE, [A, B], [0, 1]), objects_of(SIZE, [B], [0]), objects_of(SIZE, [])]
    loose = [100, 100, 200, 172]  # an IoU of 0.72, which passes five of the ten thresholds
    results = [found([A, loose], [0.9, 0.8], [0, 1]), found([B], [0.55]), found([ELSEWHERE], [0.7])]
    scores = score(truth, results, ["cat", "dog", "absent"])
    figures, cat = scores.figures, (51 + 50 * 2 / 3) / 101  # right, wrong, right
    assert figures["per_class"]["cat"]["objects"] == 2
    assert [row["box_ap"] for row in figures["per_class"].values()] == pytest.approx([cat, 0.5, None])
    assert [figures[f"box_{key}"] for key in ("ap", "ap50", "ap75", "recall")] == pytest.approx(
        [(cat + 0.5) / 2, (cat + 1) / 2, cat / 2, 0.75]
    )
    assert [figures[f"box_ap_{size}"] for size in ("small", "medium", "large")] == pytest.approx([None, 1, 0.75])
    assert figures["mask_ap"] is None and not capsys.readouterr().out
    assert best_threshold(results, scores.matches) == 0.55  # an F1 of 6/7, against 4/5 at 0.8
    matches = [[column.tolist() for column in each] for each in scores.matches]
    assert matches == [[[True, True], [False, False], [0.9, 0.8]], [[True], [False], [0.55]], [[False], [True], []]]


def test_masks_are_scored_apart_from_boxes():
    figures = score([objects_of(SIZE, [B], masks=[filled(B)])], [found([B], masks=[[100, 100, 200, 162]])], "a").figures
    assert (figures["box_ap"], figures["mask_ap"], figures["mask_ap50"]) == pytest.approx((1, 0.3, 1))


def test_no_detections_score_zero():
    scores = score([objects_of(SIZE, [A], masks=[filled(A)])], [found([], masks=[])], "a")
    assert [scores.figures[key] for key in ("box_ap", "box_ap50", "mask_ap", "mask_ap50")] == [0] * 4
    assert scores.matches[0].found_at.tolist() == [-1]


def test_the_score_is_undefined_without_objects():
    assert score([objects_of(SIZE, [])], [found([A])], "a").figures["box_ap"] is None


@pytest.mark.parametrize("flag", ["crowd", "difficult"])
@pytest.mark.parametrize("boxes", [[A], [B, A]])
def test_ignored_objects_are_neither_missed_nor_false_alarms(flag, boxes):
    scores = score([objects_of(SIZE, [A, B], **{flag: [1]})], [found(boxes)], "a")
    assert scores.figures["box_ap"] == pytest.approx(1) and scores.figures["per_class"]["a"]["objects"] == 1
    assert not scores.matches[0].wrong.any() and scores.matches[0].found_at[1] == np.inf


@pytest.mark.parametrize("boxes", [[A], [B, A]])
def test_an_object_with_no_mask_does_not_count_for_masks(boxes):
    truth = objects_of(SIZE, [A, B], masks=[filled(A), None])
    assert score([truth], [found(boxes, masks=boxes)], "a").figures["mask_ap"] == pytest.approx(1)


def test_a_hundred_detections_count_unless_an_image_has_more_objects():
    grid = [[x, y, x + 9, y + 9] for x in range(0, 150, 10) for y in range(0, 100, 10)]
    assert score([objects_of(SIZE, grid)], [found(grid)], "a").figures["box_ap"] == pytest.approx(1)
    assert score([objects_of(SIZE, grid[-1:])], [found(grid)], "a").figures["box_ap"] == 0


def test_intervals_are_those_of_scoring_each_subset_afresh_with_pycocotools():
    rng, truth, results = np.random.default_rng(0), [], []
    for _ in range(6):
        corners, labels = rng.integers(0, 80, (5, 2)), rng.integers(2, size=5)
        boxes = np.c_[corners, corners + rng.integers(15, 120, (5, 1))]
        truth.append(objects_of(SIZE, boxes[:4].tolist(), labels[:4].tolist()))
        results.append(found(boxes[1:] + rng.integers(0, 6, (4, 4)), rng.random(4), labels[1:]))

    def afresh(kept):
        figures = score(list(compress(truth, kept)), list(compress(results, kept)), "ab").figures
        return {name: value for name, value in figures.items() if name != "per_class"}

    ours = detection_intervals(score(truth, results, "ab"), np.arange(6))
    assert ours["box_ap"] and ours == {
        name: ends and pytest.approx(ends) for name, ends in intervals_of(afresh, np.arange(6)).items()
    }
