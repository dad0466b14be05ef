"""Draws the figures of how-swin-works.md with the reference attention itself: `python docs/figures/swin.py`."""

from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from torch import Tensor

import swinkit
from swinkit.ops import Window, reference

SIDE, SIZE, SHIFT = 8, 4, 2
COLOURS = ListedColormap(
    ["#8ecae6", "#ffb703", "#b5e48c", "#f4978e", "#cdb4db", "#52b69a", "#e9edc9", "#fb8500", "#6c8ebf"]
)


def groups(shift: int) -> Tensor:
    """Each token's group, (SIDE, SIDE): with equal logits and one-hot values, attention shows who hears whom."""
    values = torch.eye(SIDE**2).view(1, SIDE, SIDE, -1)
    qkv = torch.cat([0 * values, 0 * values, values], -1)
    heard = reference.window_attention(qkv, None, None, None, 1, Window.square(SIZE, shift, False))[0] > 1e-6
    return heard.int().argmax(-1).unique(return_inverse=True)[1]


def grid(axes: Axes, cells: Tensor, title: str, borders: list[int]) -> None:
    axes.pcolormesh(cells, cmap=COLOURS, vmin=-0.5, vmax=8.5, edgecolors="white", linewidth=1)
    axes.hlines(borders, 0, SIDE, "black", linewidth=2)
    axes.vlines(borders, 0, SIDE, "black", linewidth=2)
    axes.set(title=title, aspect=1, xticks=[], yticks=[], ylim=(SIDE, 0), xlim=(0, SIDE))


def windows() -> Figure:
    figure = Figure(figsize=(9, 3.45), layout="constrained")
    plain, shifted, rolled = figure.subplots(1, 3)
    grid(plain, groups(0), "Windows", [SIZE])
    grid(shifted, groups(SHIFT), "Shifted windows", [SHIFT, SHIFT + SIZE])
    grid(rolled, groups(SHIFT).roll((-SHIFT, -SHIFT), (0, 1)), "The same, rolled up and left", [SIZE])
    return figure


def masks() -> Figure:
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    allowed = reference.shift_mask(SIDE, SIDE, Window.square(SIZE, SHIFT), torch.device("cpu")) == 0
    names = ("Top left", "Top right", "Bottom left", "Bottom right")
    for axes, mask, name in zip(figure.subplots(1, 4), allowed, names, strict=True):
        axes.pcolormesh(mask, cmap=ListedColormap(["#eeeeee", "#33658a"]), vmin=0, vmax=1, edgecolors="white", lw=0.3)
        axes.set(title=name, aspect=1, xticks=[], yticks=[], xlabel="key", ylabel="query", ylim=(SIZE**2, 0))
    return figure


@torch.no_grad()
def biases() -> Figure:
    figure, model = Figure(figsize=(9, 3.3), layout="constrained"), swinkit.load("swin_t")
    for row, stage in zip(figure.subplots(2, 6), (1, 2), strict=True):
        table = model.stages[stage].blocks[0].attn.relative_position_bias_table
        for head, axes in enumerate(row):
            bias = table[:, head].view(13, 13).flip(0, 1)  # the table is indexed by query minus key
            image = axes.imshow(bias - bias.max(), cmap="magma", vmin=-10, vmax=0, extent=(-6.5, 6.5, 6.5, -6.5))
            axes.set(xticks=[], yticks=[], ylabel="" if head else f"stage {stage + 1}")
            axes.set_title(f"head {head + 1}" if stage == 1 else "", fontsize=10)
    figure.colorbar(image, ax=figure.axes, label="bias, below the head's largest", shrink=0.9)
    return figure


if __name__ == "__main__":
    for draw in (windows, masks, biases):
        draw().savefig(Path(__file__).with_name(f"{draw.__name__}.png"), dpi=100)
