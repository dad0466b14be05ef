"""The report's ROC curve, for two classes."""

import re
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from swinkit.tasks.trainable import Section

_THRESHOLDS = (0.1, 0.3, 0.5, 0.7, 0.9)
_NEGATIVE_WORDS = {
    "no",
    "non",
    "not",
    "negative",
    "neg",
    "normal",
    "healthy",
    "benign",
    "absent",
    "false",
    "good",
    "ok",
}


def roc_sections(scores: np.ndarray, targets: np.ndarray, classes: Sequence[str]) -> list[Section]:
    """Empty unless both classes occur. `scores` is (N, 2)."""
    positive = _positive_class(classes)
    own, actual = scores[:, positive], targets == positive
    if actual.all() or not actual.any():
        return []
    positives, negatives = np.sort(own[actual]), np.sort(own[~actual])

    def rates(thresholds: np.ndarray) -> list[np.ndarray]:
        """The sensitivity and the specificity, where a score from the threshold up counts as positive."""
        below = [np.searchsorted(each, thresholds) / len(each) for each in (positives, negatives)]
        return [1 - below[0], below[1]]

    sensitivity, specificity = rates(np.r_[np.unique(own), np.inf])
    marks = rates(np.array(_THRESHOLDS, own.dtype))
    figure = Figure(figsize=(4.2, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="0.6", linestyle=":")
    axes.plot(1 - specificity, sensitivity, color="C0", clip_on=False)
    axes.plot(1 - marks[1], marks[0], "o", color="C1", clip_on=False)
    axes.set(xlim=(0, 1), ylim=(0, 1), aspect="equal", xlabel="1 - specificity", ylabel="sensitivity")
    axes.spines[["top", "right"]].set_visible(False)
    note = (
        f"The positive class is {classes[positive]!r}, with {len(positives):,} images against {len(negatives):,}. "
        "An image counts as positive if its score for that class reaches the threshold. The dots are the rows below."
    )
    rows = list(zip(_THRESHOLDS, *(each.tolist() for each in marks), strict=True))
    return [Section("ROC curve", note, figure, header=["Threshold", "Sensitivity", "Specificity"], rows=rows)]


def _positive_class(classes: Sequence[str]) -> int:
    """The second class, unless it alone has a negative name such as "normal" or "no_tumour"."""
    first, second = (not _NEGATIVE_WORDS.isdisjoint(re.split(r"[\W_]+", name.lower())) for name in classes)
    return 0 if second and not first else 1
