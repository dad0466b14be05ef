"""Dividing images into splits, for every task and layout.

This package keeps two promises: no image is scored by a model that trained on it, and no test image chose the weights.
"""

from swinkit.data.splits.groups import independent_groups
from swinkit.data.splits.scoring import choose_split
from swinkit.data.splits.seen import run_folder_of

__all__ = ["choose_split", "independent_groups", "run_folder_of"]
