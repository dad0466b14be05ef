"""Classification, as the training loop sees it."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from swinkit._errors import SwinkitError, UsageError
from swinkit.data.preprocess import ImageLoader
from swinkit.data.samples import LabelledData
from swinkit.models import Backbone
from swinkit.tasks.classify.defaults import TINY, classifier_defaults
from swinkit.tasks.classify.examples import EvaluationImages, TrainingImages
from swinkit.tasks.classify.loss import Loss, Teacher, class_weights, plain_losses
from swinkit.tasks.classify.metrics import classification_intervals, classification_metrics
from swinkit.tasks.classify.report import sections
from swinkit.tasks.classify.results import scores_of
from swinkit.tasks.intervals import Intervals, intervals_of
from swinkit.tasks.matching import match_classes
from swinkit.tasks.options import FlatOptions, TrainOptions
from swinkit.tasks.starting import build_model, open_model, starting_backbone
from swinkit.tasks.trainable import Evaluation, Examples, Split, TrainingTask
from swinkit.weights.transfer_classes import match_names, rows_per_class, transfer_rows


class Training(TrainingTask[LabelledData, Backbone]):
    def __init__(self, data: LabelledData) -> None:
        super().__init__(data)
        self.summary = f"{len(data.classes):,} classes{', several to an image' if data.multi_label else ''}"
        self.metrics = ("top1", "top5", "balanced_accuracy", "macro_f1", "auroc", "loss")
        if data.multi_label:
            self.metrics = ("mean_ap", "micro_f1", "macro_f1", "exact_match", "auroc", "loss")

    def new_model(self, options: FlatOptions) -> Backbone:
        model, preprocessing = starting_backbone(options, self.data.splits["train"])
        if options.augment == "medical" or max(preprocessing.size) <= TINY:
            preprocessing = dataclasses.replace(preprocessing, resize=None)

        student = build_model(dataclasses.replace(model.config, num_classes=len(self.data.classes)))
        if not options.scratch:
            student.load_state_dict(model.state_dict() | self._head(model, student))
        student.labels, student.multi_label = self.data.classes, self.data.multi_label
        student.preprocessing = preprocessing
        return student

    def _head(self, old: Backbone, new: Backbone) -> dict[str, Tensor]:
        """The old head's rows, if it knows every class.

        Otherwise the head starts with zero weights, so that its first gradients cannot disturb the backbone.
        """
        fresh, matches = new.state_dict(), match_names(self.data.classes, old.labels, old.label_ids)
        if None not in matches and (old.task, old.multi_label) == ("classify", self.data.multi_label):
            return transfer_rows(old.state_dict(), fresh, new.config, matches)
        train = self.data.splits["train"]
        odds = (torch.from_numpy(train.counts(len(matches)) + 1) / (len(train) + 2)).logit()
        return {
            name: odds if self.data.multi_label and name.endswith("bias") else torch.zeros_like(fresh[name])
            for name in rows_per_class(new.config)
        }

    def defaults(self, options: FlatOptions, model: Backbone, device: torch.device) -> FlatOptions:
        return classifier_defaults(options, model, self.counts["train"], device.type == "cpu")

    def prepare(self, options: TrainOptions, model: Backbone, device: torch.device) -> Mapping[Split, Examples]:
        for name in model.feature_only_layers():  # a detector's backbone has them, and they would get no gradient
            model.get_submodule(name).requires_grad_(False)
        data, preprocessing = self.data, model.preprocessing
        balance = class_weights(
            options.regularization.class_weights, data.classes, data.splits["train"], data.multi_label
        )
        teacher = None
        if options.distillation.teacher is not None:
            teacher_model = open_model(options.distillation.teacher)
            if not isinstance(teacher_model, Backbone) or teacher_model.task != "classify":
                raise UsageError("The teacher must be a classifier.")
            teacher = Teacher(teacher_model, self._teacher_columns(teacher_model), preprocessing, device)
        self._loss = Loss(
            options.regularization.label_smoothing, options.distillation, data.multi_label, balance.to(device), teacher
        )
        self._loader, self.suits_cuda_graphs = ImageLoader(preprocessing), teacher is None
        splits: dict[Split, Examples] = {
            split: EvaluationImages(data.splits[split], self._loader) for split in self.counts
        }
        train = TrainingImages(data.splits["train"], len(data.classes), self._loader, options.regularization)
        return splits | {"train": train}

    def _teacher_columns(self, teacher: Backbone) -> list[int]:
        if teacher.multi_label != self.data.multi_label:
            raise UsageError("The teacher and the data must both have one label to an image, or both several.")
        try:
            return match_classes(self.data.classes, teacher).tolist()
        except SwinkitError as error:
            raise SwinkitError(
                f"The teacher must know the data's classes, so train it on them first. {error}"
            ) from None

    def loss(self, model: Backbone, batch: Any) -> Tensor:
        return self._loss(model, *batch)

    def predict(self, model: Backbone, batch: Any) -> tuple[Tensor, Tensor]:
        images, indices = batch
        return model(images).float().cpu(), indices.cpu()

    def score(self, split: Split, predictions: list[Any]) -> Evaluation:
        logits, indices = map(torch.cat, zip(*predictions, strict=True))
        indices, order = indices.sort()
        logits, samples = logits[order], self.data.splits[split].select(indices.numpy())
        classes, multi_label = self.data.classes, self.data.multi_label
        targets = samples.multi_hot(len(classes)) if multi_label else samples.labels[:, 0]
        scores = scores_of(logits, multi_label).numpy()
        figures = classification_metrics(scores, targets, classes)
        truth = torch.from_numpy(targets).to(torch.float32 if multi_label else torch.int64)
        losses, groups = plain_losses(logits, truth, multi_label).numpy(), self.groups(split)[indices.numpy()]
        figures["loss"] = float(losses.mean())

        def intervals(wanted: Collection[str]) -> Intervals:
            of_loss = intervals_of(lambda kept: {"loss": float(losses[kept].mean())}, groups)
            return classification_intervals(scores, targets, groups, wanted) | of_loss

        def look_up(row: int) -> tuple[str, Image]:
            return samples.name(row), self._loader.thumbnail(samples[row], 160)

        metrics = {name: figures[name] for name in self.metrics} | {"images": len(samples)}
        return Evaluation(metrics, intervals, lambda: sections(figures, scores, targets, classes, look_up))
