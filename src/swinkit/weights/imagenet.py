"""ImageNet-1K's classes, and where the 22K heads keep them.

imagenet.csv has a row for each class: its WordNet synset (Deng et al. 2009), its name as torchvision gives it, and its
row in Google's list of 21,843 classes. The Swin authors' 21,841 rows are that list with its last two classes moved into
its two empty ones (their data/imagenet22k_dataset.py), so every 1K class has the same row in both.
"""

import csv
from functools import cache
from importlib.resources import files


@cache
def _column(name: str) -> tuple[str, ...]:
    text = files("swinkit.weights").joinpath("imagenet.csv").read_text(encoding="utf-8")
    return tuple(row[name] for row in csv.DictReader(text.splitlines()))


def names() -> tuple[str, ...]:
    return _column("name")


def synsets() -> tuple[str, ...]:
    return _column("synset")


def rows_in_22k() -> list[int | None]:
    """None for the one class that 22K lacks."""
    return [int(row) if row else None for row in _column("row_in_22k")]


def are_names(labels: tuple[str, ...]) -> bool:
    """Whether these are the 1K classes in their usual order. Publishers add synonyms, and spell a few differently."""
    first = [label.split(",")[0].replace("_", " ").lower() for label in labels]
    return len(labels) == 1000 and sum(a == b.lower() for a, b in zip(first, names(), strict=True)) > 950
