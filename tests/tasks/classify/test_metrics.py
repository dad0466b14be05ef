import json

import numpy as np
import pytest
from sklearn import metrics as peer

from swinkit.tasks.classify.metrics import classification_metrics

NAMES = list("abcdefg")


def column(report, key):
    return [row[key] for row in report["per_class"].values()]


@pytest.mark.parametrize("ties", [False, True])
def test_single_label_equals_scikit_learn(ties):
    rng = np.random.default_rng(0)
    targets = rng.choice(7, 2500, p=np.arange(1, 8) / 28)
    scores = rng.random((2500, 7)) + 0.3 * np.eye(7)[targets]
    scores = scores.round(1) if ties else scores
    report, guesses, hot = classification_metrics(scores, targets, NAMES), scores.argmax(1), np.eye(7)[targets]
    assert report["top1"] == pytest.approx(peer.accuracy_score(targets, guesses))
    # Of equal scores scikit-learn prefers the last class, and argmax the first.
    assert report["top5"] == pytest.approx(peer.top_k_accuracy_score(6 - targets, scores[:, ::-1], k=5))
    assert report["balanced_accuracy"] == pytest.approx(peer.balanced_accuracy_score(targets, guesses))
    assert report["macro_f1"] == pytest.approx(peer.f1_score(targets, guesses, average="macro"))
    assert report["auroc"] == pytest.approx(peer.roc_auc_score(hot, scores))
    expected = peer.precision_recall_fscore_support(targets, guesses)
    for key, values in zip(("precision", "recall", "f1", "images"), expected, strict=True):
        assert column(report, key) == pytest.approx(values)
    assert column(report, "auroc") == pytest.approx(peer.roc_auc_score(hot, scores, average=None))
    assert column(report, "ap") == pytest.approx(peer.average_precision_score(hot, scores, average=None))
    matrix = [[report["confusion"][true].get(guess, 0) for guess in NAMES] for true in NAMES]
    assert matrix == peer.confusion_matrix(targets, guesses).tolist()


def test_multi_label_equals_scikit_learn():
    rng = np.random.default_rng(0)
    targets = rng.random((300, 7)) < 0.3
    scores = (0.6 * rng.random((300, 7)) + 0.3 * targets).round(2)
    report, guesses = classification_metrics(scores, targets, NAMES), scores >= 0.5
    assert report["mean_ap"] == pytest.approx(peer.average_precision_score(targets, scores))
    assert report["auroc"] == pytest.approx(peer.roc_auc_score(targets, scores))
    assert report["exact_match"] == pytest.approx(peer.accuracy_score(targets, guesses))
    for average in "micro", "macro":
        assert report[f"{average}_f1"] == pytest.approx(peer.f1_score(targets, guesses, average=average))
    assert column(report, "precision") == pytest.approx(peer.precision_score(targets, guesses, average=None))


def test_undefined_metrics_are_none():
    report = classification_metrics([[0.8, 0.1, 0.1], [0.1, 0.8, 0.1]], [0, 0], ["crane", "crane", "unseen"])
    assert list(report["per_class"]) == ["crane (0)", "crane (1)"]
    assert (column(report, "recall"), report["auroc"], report["balanced_accuracy"]) == ([0.5, None], None, 0.5)
    json.dumps(report, allow_nan=False)


def test_nan_scores_are_not_counted_right():
    assert classification_metrics(np.full((4, 2), np.nan), [0, 1, 1, 1], "ab")["top1"] == 0.25
