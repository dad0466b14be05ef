import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from swinkit._errors import UsageError
from swinkit.tasks.segment.loss import Loss, class_weights
from swinkit.tasks.segment.metrics import Confusion, segmentation_metrics


@given(st.integers(0, 999), st.integers(2, 300), st.sampled_from([1, 5, 1500]))
def test_metrics_match_scikit_learn(seed, classes, rows):
    rng = np.random.default_rng(seed)
    truths = [rng.integers(-1, classes, (rows, 2), np.int16), rng.integers(0, classes, (3, 9), np.int16)]
    guesses = [np.where(rng.random(t.shape) < 0.5, t.clip(0), rng.integers(0, classes, t.shape)) for t in truths]
    figures = segmentation_metrics(Confusion.pooled(map(Confusion.of, truths, guesses)), list(map(str, range(classes))))
    true, guess = (np.concatenate([mask.ravel() for mask in masks]) for masks in (truths, guesses))
    true, guess = true[true >= 0], guess[true >= 0]
    each = metrics.jaccard_score(true, guess, average=None)
    assert [row["iou"] for row in figures["per_class"].values() if row["iou"] is not None] == pytest.approx(each)
    assert figures["miou"] == pytest.approx(each.mean())
    assert figures["mean_dice"] == pytest.approx(metrics.f1_score(true, guess, average="macro"))
    assert figures["pixel_accuracy"] == pytest.approx((true == guess).mean())


def test_a_class_that_is_absent_or_only_predicted():
    figures = segmentation_metrics(Confusion.of(np.array([[0, 0, -1]]), np.array([[0, 1, 2]])), "abc")
    assert figures["per_class"]["a"] == {"pixels": 2, "iou": 0.5, "dice": 2 / 3, "precision": 1, "recall": 0.5}
    assert [row["iou"] for row in figures["per_class"].values()] == [0.5, 0, None] and figures["miou"] == 0.25
    unlabelled = Confusion.of(np.array([[-1]]), np.array([[0]]))
    assert segmentation_metrics(unlabelled, "ab")["miou"] is None and unlabelled.image_score() is None


@pytest.mark.parametrize(("weights", "smoothing"), [([1, 1, 1, 1], 0), ([1, 1, 1, 1], 0.2), ([0.5, 2, 1, 3], 0)])
def test_cross_entropy_matches_torch(weights, smoothing):
    heads, masks = [torch.randn(2, 4, side, side) for side in (4, 2)], torch.randint(-1, 4, (2, 15, 16))
    weights, options = torch.tensor(weights).float(), {"ignore_index": -1, "label_smoothing": smoothing}
    main, auxiliary = (
        F.cross_entropy(F.interpolate(head, (15, 16), mode="bilinear"), masks, weights, reduction="sum", **options)
        for head in heads
    )
    expected = (main + 0.4 * auxiliary) / (masks >= 0).sum()
    torch.testing.assert_close(Loss(weights, smoothing, 0)(heads, masks.short()), expected)


def test_the_loss_is_in_fp32_under_autocast():
    logits, masks = torch.randn(2, 4, 5, 3).bfloat16(), torch.randint(-1, 4, (2, 17, 12))
    expected = F.cross_entropy(F.interpolate(logits.float(), (17, 12), mode="bilinear"), masks, ignore_index=-1)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(Loss(torch.ones(4), 0, 0)([logits], masks), expected)


def test_dice_is_over_the_labelled_pixels_and_the_classes_present():
    logits, masks = torch.randn(2, 4, 6, 6), torch.randint(-1, 3, (2, 6, 6))
    chances, true = logits.softmax(1).movedim(1, -1)[masks >= 0], masks[masks >= 0]
    dice = [(2 * chances[true == k, k].sum() + 1) / (chances[:, k].sum() + (true == k).sum() + 1) for k in range(3)]
    with_dice, without = (Loss(torch.ones(4), 0, weight)([logits], masks) for weight in (2, 0))
    torch.testing.assert_close(with_dice - without, 2 * (1 - sum(dice) / 3))


def test_an_unlabelled_batch_has_zero_loss_and_gradient():
    logits = torch.randn(1, 3, 4, 4, requires_grad=True)
    loss = Loss(torch.ones(3), 0.1, 1)([logits, logits], torch.full((1, 8, 8), -1))
    loss.backward()
    assert loss == 0 and (logits.grad == 0).all()


@pytest.mark.parametrize(("choice", "ratio"), [("none", 1), ("balanced", 10), ({"Road": 3}, 3)])
def test_class_weights(choice, ratio):
    pixels = np.array([10_000, 100])
    weights = class_weights(choice, ("land", "road"), pixels).numpy()
    assert (weights[1] / weights[0], np.average(weights, weights=pixels)) == pytest.approx((ratio, 1))
    with pytest.raises(UsageError, match="Did you mean 'road'"):
        class_weights({"raod": 2}, ("land", "road"), pixels)
