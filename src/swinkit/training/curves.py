"""Plots of metrics.jsonl: one run's for its report, and several runs' together."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from swinkit.training.schedule import History, deciding_metric

_DASHES = ("-", "--", ":", "-.")  # once the ten colours are used


def plot_run(history: History, metric: str, best: int) -> Figure:
    panels = {"Loss": {"loss": "training", "val_loss": "validation"}}
    if "val_loss" not in history[0]:
        panels = {"Loss": {"loss": "training"}}
    if metric != "loss" and f"val_{metric}" in history[0]:
        panels[f"Validation {metric}"] = {f"val_{metric}": ""}
    panels["Rate at the end of the epoch"] = {"lr": ""}
    figure = Figure(figsize=(10.5, 3), layout="constrained")
    for axes, (title, series) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for key, label in series.items():
            _plot(axes, _epochs(history), history, key, color="C1" if key.startswith("val_") else "C0", label=label)
        if f"val_{deciding_metric(history[-1], metric)}" in series:
            _shade_intervals(axes, history)
        axes.axvline(best, color="0.6", linestyle=":", zorder=0)
        _label_epoch_axis(axes, title, len(history))
    figure.axes[0].legend(frameon=False)
    return figure


def plot_runs(histories: Mapping[str, History], metric: str) -> Figure:
    columns = min(max(110 // (max(map(len, histories)) + 8), 1), 5)
    figure = Figure(figsize=(10.5, 3.2 + 0.22 * -(-len(histories) // columns)), layout="constrained")
    loss, score, timed = figure.subplots(1, 3)
    for index, history in enumerate(histories.values()):
        style = {"color": f"C{index % 10}", "linestyle": _DASHES[index // 10 % len(_DASHES)]}
        _plot(loss, _epochs(history), history, "loss", **style)
        _plot(score, _epochs(history), history, f"val_{metric}", **style)
        _plot(timed, list(accumulate(line["seconds"] / 60 for line in history)), history, f"val_{metric}", **style)
    epochs = max(map(len, histories.values()))
    _label_epoch_axis(loss, "Training loss", epochs)
    _label_epoch_axis(score, f"Validation {metric}", epochs)
    timed.set(title=f"Validation {metric}", xlabel="minutes", xlim=(0, None))
    timed.spines[["top", "right"]].set_visible(False)
    names = [name.encode(errors="backslashreplace").decode().replace("$", r"\$") for name in histories]  # not TeX
    figure.legend(loss.lines, names, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _epochs(history: History) -> list[int]:
    return [line["epoch"] for line in history]


def _plot(axes: Axes, x: Sequence[float], history: History, key: str, **style: str) -> None:
    values: list = [line.get(key) for line in history]
    axes.plot(x, values, marker="." if len(history) < 50 else "")[0].set(**style)


def _shade_intervals(axes: Axes, history: History) -> None:
    if known := [(line["epoch"], *line["interval"]) for line in history if line.get("interval")]:
        epochs, lows, highs = zip(*known, strict=True)
        axes.fill_between(epochs, lows, highs, color="C1", alpha=0.15, linewidth=0)


def _label_epoch_axis(axes: Axes, title: str, epochs: int) -> None:
    axes.set(title=title, xlabel="epoch", xlim=(0.5, epochs + 0.5))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
