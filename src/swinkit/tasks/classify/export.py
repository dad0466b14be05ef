"""Exporting a classifier, or a backbone that gives vectors."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from swinkit.data.preprocess import ImageLoader
from swinkit.tasks.exportable import ExportRules


class Export(ExportRules):
    def unlabelled_input(self, loader: ImageLoader, path: str, fixed_size: bool) -> Tensor:
        return loader.prepare(path)

    def agreement(self, model: Any, exact: Tensor, quantised: Tensor) -> Tensor:
        if not model.config.num_classes:
            return F.cosine_similarity(exact, quantised, 0)
        return ((exact > 0) == (quantised > 0)).all() if model.multi_label else exact.argmax() == quantised.argmax()
