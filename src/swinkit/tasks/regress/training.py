"""Regression, as the training loop sees it.

The model learns standardised targets, so that one learning rate suits any unit. Saving folds each column's mean and
deviation into the head, so a saved or exported model gives the targets' own units with no further step.
"""

import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from swinkit._device import pick_device
from swinkit._errors import SwinkitError, quote_some
from swinkit.data.preprocess import ImageLoader
from swinkit.data.samples import LabelledData
from swinkit.models import Backbone
from swinkit.tasks.classify.examples import EvaluationImages, TrainingImages
from swinkit.tasks.intervals import Intervals, intervals_of
from swinkit.tasks.options import FlatOptions, TrainOptions
from swinkit.tasks.regress.defaults import regressor_defaults
from swinkit.tasks.regress.metrics import regression_intervals, regression_metrics
from swinkit.tasks.regress.report import Predictions, sections
from swinkit.tasks.regress.ridge import fit_head
from swinkit.tasks.starting import build_model, starting_backbone
from swinkit.tasks.trainable import Evaluation, Examples, Split, TrainingTask
from swinkit.weights.transfer_classes import match_names, rows_per_class, transfer_rows

_LARGEST = 1e18  # whose square float32 still holds


class Training(TrainingTask[LabelledData, Backbone]):
    suits_cuda_graphs = True

    def __init__(self, data: LabelledData) -> None:
        super().__init__(data)
        self.summary = f"{len(data.classes):,} number{'s' * (len(data.classes) > 1)} for each image"
        # Columns may differ in their units, and only R² has none.
        self.metrics = ("mae", "rmse", "r2", "loss") if len(data.classes) == 1 else ("r2", "mae", "rmse", "loss")
        for samples in data.splits.values():
            if (too_large := ~(np.abs(samples.numbers) < _LARGEST)).any():
                row, column = np.argwhere(too_large)[0]
                raise SwinkitError(
                    f"{data.classes[column]} is {samples.numbers[row, column]:g} for {samples.name(row)}, "
                    f"and a target must be a number within ±{_LARGEST:g}."
                )
        values = data.splits["train"].numbers
        if not (varies := np.ptp(values, axis=0) > 0).any():
            raise SwinkitError(f"Every training image has the same {quote_some(data.classes)}, so none can be learnt.")
        self._mean, self._std = values.mean(0), np.where(varies, values.std(0), 1)

    def new_model(self, options: FlatOptions) -> Backbone:
        old, preprocessing = starting_backbone(options, self.data.splits["train"])
        model = build_model(dataclasses.replace(old.config, num_classes=len(self.data.classes)))
        model.task, model.labels = "regress", self.data.classes
        model.preprocessing = dataclasses.replace(preprocessing, resize=None)  # no centre crop: the edges may matter
        if not options.scratch:
            fresh = {name: model.state_dict()[name] for name in rows_per_class(model.config)}
            model.load_state_dict(old.state_dict() | fresh)
            model.load_state_dict(self._head(old, model, pick_device(options.device)), strict=False)
            _rescale_outputs(model, scale=1 / self._std, shift=-self._mean / self._std)
        return model

    def _head(self, old: Backbone, new: Backbone, device: torch.device) -> dict[str, Tensor]:
        """In the targets' own units. Columns that the old head predicts keep their weights."""
        matches, head = match_names(self.data.classes, old.labels if old.task == "regress" else None), new.state_dict()
        if None in matches:
            weight, bias = map(torch.from_numpy, fit_head(new, self.data.splits["train"], device))
            head = {name: bias if name.endswith("bias") else weight for name in rows_per_class(new.config)}
        return head | transfer_rows(old.state_dict(), head, new.config, matches) if old.task == "regress" else head

    def for_saving(self, model: Backbone) -> Backbone:
        saved = copy.deepcopy(model)
        _rescale_outputs(saved, scale=self._std, shift=self._mean)
        return saved

    def defaults(self, options: FlatOptions, model: Backbone, device: torch.device) -> FlatOptions:
        return regressor_defaults(options, model, self.counts["train"], device.type == "cpu")

    def prepare(self, options: TrainOptions, model: Backbone, device: torch.device) -> Mapping[Split, Examples]:
        for name in model.feature_only_layers():  # a detector's backbone has them, and they would get no gradient
            model.get_submodule(name).requires_grad_(False)
        self._loader, train = ImageLoader(model.preprocessing), self.data.splits["train"]
        splits: dict[Split, Examples] = {
            split: EvaluationImages(self.data.splits[split], self._loader) for split in self.counts
        }
        standardised = dataclasses.replace(train, values=(train.numbers - self._mean) / self._std)
        return splits | {"train": _TrainingImages(standardised, 0, self._loader, options.regularization)}

    def loss(self, model: Backbone, batch: Any) -> Tensor:
        images, targets = batch
        return F.mse_loss(model(images).float(), targets)

    def predict(self, model: Backbone, batch: Any) -> tuple[Tensor, Tensor]:
        images, indices = batch
        return model(images).float().cpu(), indices.cpu()

    def score(self, split: Split, predictions: list[Any]) -> Evaluation:
        outputs, indices = map(torch.cat, zip(*predictions, strict=True))
        indices, order = indices.sort()
        samples, groups = self.data.splits[split].select(indices.numpy()), self.groups(split)[indices.numpy()]
        predicted, true = outputs[order].numpy() * self._std + self._mean, samples.numbers
        losses = (((predicted - true) / self._std) ** 2).mean(1)
        figures = regression_metrics(predicted, true, self.data.classes) | {"loss": float(losses.mean())}

        def intervals(wanted: Collection[str]) -> Intervals:
            of_loss = intervals_of(lambda kept: {"loss": float(losses[kept].mean())}, groups)
            return regression_intervals(predicted, true, groups) | of_loss

        def look_up(row: int) -> tuple[str, Image]:
            return samples.name(row), self._loader.thumbnail(samples[row], 160)

        found = Predictions(self.data.classes, predicted, true, self._mean, self._std)
        metrics = {name: figures[name] for name in self.metrics} | {"images": len(samples)}
        return Evaluation(metrics, intervals, lambda: sections(figures, found, look_up))


class _TrainingImages(TrainingImages):
    def target(self, index: int) -> np.ndarray:
        return self.samples.numbers[index]


@torch.no_grad()
def _rescale_outputs(model: Backbone, scale: np.ndarray, shift: np.ndarray) -> None:
    """Each output becomes `scale` times what it was, plus `shift`."""
    for name in model.config.head_layers:
        layer: Any = model.get_submodule(name)
        layer.weight.mul_(layer.weight.new_tensor(scale).reshape(-1, 1))
        layer.bias.mul_(layer.bias.new_tensor(scale)).add_(layer.bias.new_tensor(shift))
