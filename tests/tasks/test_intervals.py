import numpy as np
import pytest
from scipy import stats

from swinkit.tasks.classify.metrics import classification_intervals, classification_metrics
from swinkit.tasks.classify.roc import roc_sections
from swinkit.tasks.intervals import intervals_of
from swinkit.tasks.regress.metrics import regression_intervals


def top1_interval(hits, groups):
    return intervals_of(lambda kept: {"top1": hits[kept].mean()}, groups)["top1"]


@pytest.mark.parametrize(("right", "images"), [(149, 153), (100, 100), (0, 60), (30, 60)])
def test_an_accuracy_gets_about_wilsons_interval(right, images):
    expected = stats.binomtest(right, images).proportion_ci(method="wilson")
    assert top1_interval(np.arange(images) < right, np.arange(images)) == pytest.approx(expected, abs=0.005)


def test_copies_do_not_narrow_an_interval_and_one_group_gives_none():
    hits, groups = np.arange(20) < 15, np.arange(20)
    assert top1_interval(hits.repeat(5), groups.repeat(5)) == pytest.approx(top1_interval(hits, groups))
    assert top1_interval(hits, groups * 0) is None


@pytest.mark.slow
def test_intervals_hold_the_true_score_about_19_times_in_20():
    rng, covered = np.random.default_rng(0), []
    truth = {"auroc": stats.norm.cdf(2**-0.5), "top1": stats.norm.cdf(0.5), "mae": (2 / np.pi) ** 0.5, "r2": 0.75}
    for _ in range(200):
        targets, values, noise = rng.integers(2, size=40), rng.normal(0, 2, (40, 1)), rng.normal(size=(40, 1))
        scores = (noise + targets[:, None] - 0.5) * [-1, 1]
        found = classification_intervals(scores, targets, np.arange(40))
        found |= regression_intervals(values + noise, values, np.arange(40))
        covered.append([found[name][0] <= value <= found[name][1] for name, value in truth.items()])
    assert np.mean(covered, 0) == pytest.approx([0.95] * 4, abs=0.035)


@pytest.mark.parametrize("multi_label", [False, True])
def test_each_classification_figure_lies_inside_its_interval(multi_label):
    rng = np.random.default_rng(0)
    scores, targets = rng.random((30, 7)), rng.random((30, 7)) < 0.3 if multi_label else rng.integers(7, size=30)
    figures = {k: v for k, v in classification_metrics(scores, targets, "abcdefg").items() if isinstance(v, float)}
    found = classification_intervals(scores, targets, np.arange(30))
    assert found.keys() == figures.keys()
    assert all(low <= figures[name] <= high < low + 0.5 for name, (low, high) in found.items())


@pytest.mark.parametrize(
    ("classes", "positive"), [(("0", "1"), 1), (("cancer", "no_cancer"), 0), (("Normal", "TB"), 1)]
)
def test_the_roc_curve_is_scikit_learns(classes, positive):
    from sklearn.metrics import roc_curve

    rng = np.random.default_rng(0)
    own, actual = rng.random(50).round(1), rng.random(50) < 0.4
    scores = np.c_[1 - own, own] if positive else np.c_[own, 1 - own]
    (section,) = roc_sections(scores, np.where(actual, positive, 1 - positive), classes)
    expected = np.c_[roc_curve(actual, own, drop_intermediate=False)[:2]]
    assert section.figure.axes[0].lines[1].get_xydata()[::-1] == pytest.approx(expected)
    assert section.rows[2] == pytest.approx((0.5, (own[actual] >= 0.5).mean(), (own[~actual] < 0.5).mean()))
