"""The learning rate and the best epoch, as functions of a run's history. There is no state to save."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from swinkit.tasks.intervals import LOWER_IS_BETTER
from swinkit.tasks.options import Optimization

FLOOR = 0.01  # of the peak

History = Sequence[Mapping[str, Any]]  # the lines of metrics.jsonl


def rate_factor(options: Optimization, step: int, steps_per_epoch: int, history: History, metric: str) -> float:
    """The rate over its peak at a step, counted from 0 over the whole run."""
    warmup = round(options.warmup_epochs * steps_per_epoch)
    if step < warmup:
        return (step + 1) / (warmup + 1)
    if options.schedule == "plateau":
        assert options.plateau_epochs
        stale = epochs_without_gain(history, metric)[math.ceil(options.warmup_epochs) :]
        return max(0.5 ** sum(count > 0 and count % options.plateau_epochs == 0 for count in stale), FLOOR)
    if options.schedule == "steps":
        assert options.step_epochs
        return 0.1 ** sum(step >= epoch * steps_per_epoch for epoch in options.step_epochs)
    period = options.epochs * steps_per_epoch - warmup
    if options.schedule == "linear":
        return 1 - (step - warmup) / period
    if options.schedule == "restarts":
        assert options.restart_epochs
        period = options.restart_epochs * steps_per_epoch
        step, period = (step, period - warmup) if step < period else (step % period + warmup, period)
    return FLOOR + (1 - FLOOR) * (1 + math.cos(math.pi * (step - warmup) / period)) / 2


def epochs_without_gain(history: History, metric: str) -> list[int]:
    """After each epoch, how many have passed since the metric last rose above its best."""
    counts: list[int] = []
    best = -math.inf
    for line in history:
        score = _score(line, metric)
        counts.append(0 if score > best or not counts else counts[-1] + 1)
        best = max(best, score)
    return counts


def best_epoch(history: History, metric: str) -> int:
    """Counted from 1: the last, unless the top score beats it by more than the noise of the two.

    The top of many noisy scores is mostly luck, so choosing it would flatter the model and not improve it.
    """
    top, last = history[top_epoch(history, metric) - 1], history[-1]
    if "interval" not in last:  # a format 1 run, which has no intervals
        return top["epoch"]
    if last["interval"] is None:
        return last["epoch"]
    # Newcombe's interval of a difference: each score's margin towards the other, added in quadrature.
    upward = _margins(last, metric)[1]
    downward = _margins(top, metric)[0] if top.get("interval") else upward
    return (top if _score(top, metric) - _score(last, metric) > math.hypot(upward, downward) else last)["epoch"]


def _margins(line: Mapping[str, Any], metric: str) -> list[float]:
    """How much worse, and how much better, the true score may be."""
    sign = -1 if deciding_metric(line, metric) in LOWER_IS_BETTER else 1
    worst, best = sorted(sign * end for end in line["interval"])
    return [_score(line, metric) - worst, best - _score(line, metric)]


def top_epoch(history: History, metric: str) -> int:
    """Counted from 1. The lower validation loss breaks a tie, or the later epoch where the task has no such loss."""
    order = history if "val_loss" in history[0] else history[::-1]
    return max(order, key=lambda line: (_score(line, metric), _score(line, "loss")))["epoch"]


def deciding_metric(line: Mapping[str, Any], metric: str) -> str:
    """The loss stands in for a metric that the validation split does not define, such as the AUROC of one class."""
    return "loss" if line.get(f"val_{metric}") is None else metric


def _score(line: Mapping[str, Any], metric: str) -> float:
    """Higher is better."""
    metric = deciding_metric(line, metric)
    value = line.get(f"val_{metric}")
    return -math.inf if value is None else -value if metric in LOWER_IS_BETTER else value
