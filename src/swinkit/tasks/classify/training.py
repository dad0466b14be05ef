"""Classification, as the training loop sees it."""

import dataclasses
import hashlib
import logging
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from swinkit import weights
from swinkit._errors import SwinkitError, UsageError
from swinkit._train_options import TrainOptions
from swinkit.data import augment
from swinkit.data.datasets import read_dataset, save_held_out, training_splits
from swinkit.data.preprocess import ImageLoader, adjust, fit_bands
from swinkit.data.samples import Samples, class_key
from swinkit.models import Classifier, Swin, build
from swinkit.tasks.classify.defaults import TINY, classifier_defaults
from swinkit.tasks.classify.loss import Loss, Teacher, class_weights, plain_loss
from swinkit.tasks.classify.matching import match_classes
from swinkit.tasks.classify.metrics import classification_metrics
from swinkit.tasks.classify.sections import sections
from swinkit.tasks.trainable import Evaluation, Examples, Split, TrainingTask

log = logging.getLogger("swinkit")

_SPLITS: tuple[Split, ...] = ("train", "val", "test")


class _TrainingImages(Examples):
    """Batches of augmented images and their targets, (B, classes)."""

    def __init__(self, samples: Samples, classes: int, loader: ImageLoader, options: TrainOptions) -> None:
        self.samples, self.classes, self.loader, preprocessing = samples, classes, loader, loader.preprocessing
        self.options = dataclasses.replace(options, model=None, teacher=None)
        self.mean, self.std = torch.tensor([preprocessing.mean, preprocessing.std])[..., None, None]
        self.augmentation = augment.Augmentation(
            kind=options.augment,
            size=preprocessing.size,
            interpolation=preprocessing.interpolation,
            crop_scale=options.crop_scale,
            magnitude=options.rand_augment,
        )
        # Enough pixels that few crops are enlarged, and no more.
        self.short_side = math.ceil(max(preprocessing.size) / math.sqrt(max(options.crop_scale or 1, 0.25)))

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        if self.options.augment == "none":  # exactly what `predict` sees
            image = self.loader.prepare(self.samples[index]) * self.std + self.mean
        else:
            image = self.loader.load(self.samples[index], self.short_side)
        image = augment.erase((self.augmentation(image) - self.mean) / self.std, self.options.erasing)
        return image, torch.from_numpy(self.samples.multi_hot(self.classes, index)).float()

    def collate(self, items: list[Any]) -> tuple[Tensor, Tensor]:
        images, targets = map(torch.stack, zip(*items, strict=True))
        return augment.mix(images, targets, self.options.mixup, self.options.cutmix)


class _EvaluationImages(Examples):
    """Batches of images as `predict` sees them, and their indices."""

    def __init__(self, samples: Samples, loader: ImageLoader) -> None:
        self.samples, self.loader = samples, loader

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.loader.prepare(self.samples[index]), index

    def collate(self, items: list[Any]) -> tuple[Tensor, Tensor]:
        images, indices = zip(*items, strict=True)
        return torch.stack(images), torch.tensor(indices)


class Classification(TrainingTask):
    name = "classify"

    def __init__(self, path: str, options: TrainOptions) -> None:
        data = read_dataset(path)
        self._holds_out = "val" not in data.splits
        self.data = data = training_splits(data, val_fraction=options.val_fraction, seed=options.seed)
        self.counts = {split: len(data.splits[split]) for split in _SPLITS if split in data.splits}
        self.summary = f"{len(data.classes):,} classes{', several to an image' if data.multi_label else ''}"
        self.metrics = ("top1", "top5", "balanced_accuracy", "macro_f1", "auroc", "loss")
        if data.multi_label:
            self.metrics = ("mean_ap", "micro_f1", "macro_f1", "exact_match", "auroc", "loss")
        digest = hashlib.sha256(ascii(data.classes).encode() + data.splits["train"].text)
        for samples in data.splits.values():
            digest.update(samples.spans.astype("<i8").tobytes() + samples.labels.astype("<i4").tobytes())
        self.fingerprint = digest.hexdigest()

    def new_model(self, options: TrainOptions) -> Classifier:
        channels, ranges = fit_bands(self.data.splits["train"])
        shape = TrainOptions(size=options.size, window=options.window).given() | {"in_channels": channels}
        if options.scratch and weights.is_preset(options.model):
            model = weights.create(options.model, **shape)
        else:
            model = _open(options.model, **shape)
        preprocessing = adjust(dataclasses.replace(model.preprocessing, ranges=ranges), range=options.range)
        if (own := model.preprocessing.ranges) and own != ranges and not (options.range or options.scratch):
            log.warning(
                f"The model was trained on values from {own[0][0]:g} to {own[0][1]:g} (in the first band), "
                "but this run scales them to suit its own data. To choose the scaling, give --range LO HI."
            )
        if options.augment == "medical" or max(preprocessing.size) <= TINY:
            preprocessing = dataclasses.replace(preprocessing, resize=None)

        student = build(dataclasses.replace(model.config, num_classes=len(self.data.classes)))
        if not options.scratch:
            student.load_state_dict(model.state_dict() | self._head(model, student))
        student.labels, student.multi_label = self.data.classes, self.data.multi_label
        student.preprocessing = preprocessing
        return student

    def _head(self, old: Classifier, new: Classifier) -> dict[str, Tensor]:
        """The old head's rows if it knows every class. Else a head that starts by ignoring its input, so that its
        first gradients cannot disturb the backbone."""
        tensors = {name: tensor for name, tensor in new.state_dict().items() if name.startswith("head")}
        known = {class_key(name): row for names in (old.labels, old.label_ids) for row, name in enumerate(names or ())}
        rows = [known.get(class_key(name)) for name in self.data.classes]
        if None not in rows and old.multi_label == self.data.multi_label:
            return {name: old.state_dict()[name][rows] for name in tensors}
        train = self.data.splits["train"]
        odds = (torch.from_numpy(train.counts(len(rows)) + 1) / (len(train) + 2)).logit()
        return {
            name: odds if self.data.multi_label and name.endswith("bias") else torch.zeros_like(tensor)
            for name, tensor in tensors.items()
        }

    def defaults(self, options: TrainOptions, model: nn.Module, device: torch.device) -> TrainOptions:
        assert isinstance(model, Classifier)
        return classifier_defaults(options, model, self.counts["train"], device.type == "cpu")

    def prepare(self, options: TrainOptions, model: nn.Module, device: torch.device) -> Mapping[Split, Examples]:
        assert isinstance(model, Classifier)
        if isinstance(model, Swin):
            model.output_norms.requires_grad_(False)  # a detector's backbone has them, and the head does not use them
        data, preprocessing = self.data, model.preprocessing
        balance = class_weights(options.class_weights, data.classes, data.splits["train"], data.multi_label)
        teacher = None
        if options.teacher is not None:
            tutor = _open(options.teacher)
            teacher = Teacher(tutor, self._teacher_columns(tutor), preprocessing, device)
        self._loss = Loss(options, data.multi_label, balance.to(device), teacher)
        self._loader = ImageLoader(preprocessing)
        splits: dict[Split, Examples] = {
            split: _EvaluationImages(data.splits[split], self._loader) for split in self.counts
        }
        return splits | {"train": _TrainingImages(data.splits["train"], len(data.classes), self._loader, options)}

    def _teacher_columns(self, teacher: Classifier) -> list[int]:
        if teacher.multi_label != self.data.multi_label:
            raise UsageError("The teacher and the data must both have one label to an image, or both several.")
        try:
            return match_classes(self.data.classes, teacher).tolist()
        except SwinkitError as error:
            raise SwinkitError(
                f"The teacher must know the data's classes, so train it on them first. {error}"
            ) from None

    def record_split(self, run: Path) -> None:
        if self._holds_out:
            save_held_out(self.data.splits["val"], run)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return self._loss(model, *batch)

    def predict(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        images, indices = batch
        return model(images).float().cpu(), indices.cpu()

    def score(self, split: Split, predictions: list[Any]) -> Evaluation:
        logits, indices = map(torch.cat, zip(*predictions, strict=True))
        indices, order = indices.sort()
        logits, samples = logits[order], self.data.splits[split].select(indices.numpy())
        classes, multi_label = self.data.classes, self.data.multi_label
        targets = samples.multi_hot(len(classes)) if multi_label else samples.labels[:, 0]
        scores = (logits.sigmoid() if multi_label else logits.softmax(1)).numpy()
        figures = classification_metrics(scores, targets, classes)
        truth = torch.from_numpy(targets).to(torch.float32 if multi_label else torch.int64)
        figures["loss"] = plain_loss(logits, truth, multi_label).item()

        def look_up(row: int) -> tuple[str, Image]:
            return samples.name(row), self._loader.thumbnail(samples[row], 160)

        metrics = {name: figures[name] for name in self.metrics} | {"images": len(samples)}
        return Evaluation(metrics, lambda: sections(figures, scores, targets, classes, look_up))


def _open(source: Any, **overrides: Any) -> Classifier:
    """A model of our own. One that was passed as an object goes through a file, and so is left as it is."""
    if isinstance(source, str):
        return weights.load(source, **overrides)
    with tempfile.TemporaryDirectory() as folder:
        weights.save(source, folder)
        return weights.load(folder, **overrides)
