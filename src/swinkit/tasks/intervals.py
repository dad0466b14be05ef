"""How far a score could move on other images of the same kind: a 95% confidence interval for any metric."""

import math
from collections.abc import Callable, Mapping

import numpy as np

Interval = list[float]  # low and high
Intervals = dict[str, Interval | None]  # None for an undefined score, or one from a single group
Measure = Callable[[np.ndarray], Mapping[str, float | None]]  # the scores of the images that a boolean mask keeps

LOWER_IS_BETTER = ("loss", "mae", "rmse")  # these and r2 are the only scores that are not fractions

_BLOCKS = (10, 200)  # the fewest and the most jackknife blocks
_BUDGET = 20_000_000  # values to process, over all blocks


def intervals_of(measure: Measure, groups: np.ndarray, cost: int = 0) -> Intervals:
    """The standard error is the jackknife's: the spread of the score as each block of whole groups is left out.

    `cost` is about how many values one call of `measure` processes. A costly measure gets fewer blocks.
    """
    distinct, group_of = np.unique(groups, return_inverse=True)
    blocks = min(len(distinct), int(np.clip(_BUDGET // max(cost, len(groups)), *_BLOCKS)))
    scores = measure(np.ones(len(groups), bool))
    repeats = [measure(group_of % blocks != block) for block in range(blocks if blocks > 1 else 0)]
    intervals: Intervals = dict.fromkeys(scores)
    for name, score in scores.items():
        values = [value for repeat in repeats if (value := repeat[name]) is not None]
        if score is not None and len(values) > 1:
            error = math.sqrt((len(values) - 1) * np.var(values))
            intervals[name] = _interval(name, score, error, _student_t(len(values) - 1), len(distinct))
    return intervals


def _interval(name: str, score: float, error: float, t: float, groups: int) -> Interval:
    if name in LOWER_IS_BETTER:
        return _positive(score, t * error)
    if name == "r2":
        return [1 - end for end in reversed(_positive(1 - score, t * error))]
    # Wilson's interval, for the number of trials that would give this error. A perfect score shows no spread, and is
    # still uncertain.
    variance = score * (1 - score)
    spread = t**2 * (error**2 / variance if error > 1e-12 and variance > 0 else 1 / groups)
    centre, half = score + spread / 2, math.sqrt(spread * variance + spread**2 / 4)
    return [max(min((centre - half) / (1 + spread), score), 0.0), min(max((centre + half) / (1 + spread), score), 1.0)]


def _positive(value: float, margin: float) -> Interval:
    """Symmetric in the logarithm, as suits an error that is a mean of skewed values."""
    factor = math.exp(min(margin / value, 10)) if value > 0 else 1
    return [value / factor, value * factor]


def _student_t(freedom: int) -> float:
    """The 97.5th percentile, by its Cornish-Fisher series. That is within 1% from two degrees of freedom."""
    return (
        12.706 if freedom == 1 else sum(term / freedom**n for n, term in enumerate((1.96, 2.372, 2.822, 2.556, 1.59)))
    )
