"""Segmentation, as the training loop sees it."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from swinkit._device import pick_device
from swinkit._log import log
from swinkit.data.masks.coding import IGNORED
from swinkit.data.masks.dataset import MaskDataset
from swinkit.data.preprocess import ImageLoader
from swinkit.models.heads.base import SegmentationNetwork
from swinkit.tasks.intervals import Intervals, intervals_of
from swinkit.tasks.options import FlatOptions, TrainOptions
from swinkit.tasks.scale import ScaleChooser
from swinkit.tasks.segment.defaults import crop_and_resize, new_head, segmenter_defaults
from swinkit.tasks.segment.examples import Crops, WholeImages
from swinkit.tasks.segment.inference import Segmenter, usual_factor
from swinkit.tasks.segment.loss import Loss, class_weights
from swinkit.tasks.segment.metrics import Confusion, segmentation_intervals, segmentation_metrics
from swinkit.tasks.segment.report import ImageScore, MaskPreview, class_table, confusions, worst_images
from swinkit.tasks.segment.results import Classes
from swinkit.tasks.starting import build_model, copy_backbone, starting_model
from swinkit.tasks.trainable import Evaluation, Examples, Section, Split, TrainingTask
from swinkit.tasks.training_scale import with_training_scale
from swinkit.weights.transfer_classes import match_names, transfer_rows


class Training(TrainingTask[MaskDataset, SegmentationNetwork]):
    suits_cuda_graphs = True

    metrics = ("miou", "mean_dice", "pixel_accuracy", "loss")

    def __init__(self, data: MaskDataset) -> None:
        super().__init__(data)
        self.summary = f"{len(data.classes):,} classes, in masks"
        self._train = self.data.splits["train"]
        self._sizes, self._pixels = data.sizes[self._train.rows], data.pixels(self._train)
        self._head_is_trained = False

    def annotations(self, run_format: int) -> bytes:
        areas = np.c_[self.data.areas, self.data.sizes].astype("<i8").tobytes()
        return areas if run_format == 1 else areas + self.data.checksums.astype("<u4").tobytes()

    def new_model(self, options: FlatOptions) -> SegmentationNetwork:
        start = starting_model(options, self._train)
        classes, on_cpu = self.data.classes, pick_device(options.device).type == "cpu"
        backbone = start.config.backbone.headless()
        has_head = isinstance(start, SegmentationNetwork)
        if has_head and options.head_width in (None, start.config.width):
            model = build_model(replace(start.config, num_classes=len(classes)))
            self._head_is_trained = not options.scratch
        else:
            model = build_model(new_head(backbone, len(classes), len(self._train), options.head_width, on_cpu))
            if has_head and not options.scratch:
                log.warning(f"The model's head is {start.config.width} wide, so only its backbone is used.")
        self._init_class_biases(model)
        if self._head_is_trained:
            old, matches = start.state_dict(), match_names(classes, start.labels)
            known = len(matches) - matches.count(None)
            log.info(f"The model's head is kept, and it already knows {known:,} of the {len(classes):,} classes.")
            model.load_state_dict(old | transfer_rows(old, model.state_dict(), model.config, matches))
        elif not options.scratch:
            copy_backbone(start, model)
        size, resize = crop_and_resize(options, backbone, self._train, self._sizes, on_cpu)
        preprocessing = replace(start.preprocessing, size=size, resize=resize, max_side=None, interpolation="bilinear")
        is_aerial = options.augment == "aerial"
        model.preprocessing = with_training_scale(preprocessing, self._train, self._sizes, usual_factor, is_aerial)
        model.labels, model.label_ids = classes, self.data.coding.ids
        return model

    @torch.no_grad()
    def _init_class_biases(self, model: SegmentationNetwork) -> None:
        """Half the log of each class's pixel count. Only half, since the crops favour the rare classes."""
        logs = torch.from_numpy(self._pixels + 1 + self._pixels.sum() * 1e-4).log() / 2
        for layer in model.classifiers():
            layer.bias.copy_(logs - logs.mean())

    def defaults(self, options: FlatOptions, model: SegmentationNetwork, device: torch.device) -> FlatOptions:
        return segmenter_defaults(options, model, self._sizes, self._head_is_trained, device.type == "cpu")

    def prepare(
        self, options: TrainOptions, model: SegmentationNetwork, device: torch.device
    ) -> Mapping[Split, Examples]:
        regularization = options.regularization
        balance = class_weights(regularization.class_weights, self.data.classes, self._pixels)
        self._loss = Loss(balance.to(device), regularization.label_smoothing, regularization.dice)
        self._loader, self._tiles = ImageLoader(model.preprocessing), options.optimization.batch_size
        self._colours = Classes.of(model, len(self.data.classes)).colours
        chooser = ScaleChooser(model, model.preprocessing, partial(usual_factor, model.preprocessing))
        splits: dict[Split, Examples] = {
            split: WholeImages(self.data, self.data.splits[split], self._loader, chooser) for split in self.counts
        }
        return splits | {"train": Crops(self.data, self._loader, regularization)}

    def loss(self, model: SegmentationNetwork, batch: Any) -> Tensor:
        images, masks = batch
        return self._loss(model.training_logits(images), masks)

    def predict(self, model: SegmentationNetwork, batch: Any) -> list[ImageScore]:
        segmenter, scored = Segmenter(model, batch_size=self._tiles), []
        for image, truth, index, side in batch:
            prediction, loss = torch.empty_like(truth), torch.zeros((), device=truth.device)
            for rows, columns, logits in segmenter.scores(image.cpu(), truth.shape, side):  # a GPU cannot resize uint8
                prediction[rows, columns] = logits.max(2).indices
                classes = truth[rows, columns].flatten().long()
                loss += F.cross_entropy(logits.flatten(0, 1), classes, ignore_index=IGNORED, reduction="sum")
            prediction = prediction.cpu()
            confusion = Confusion.of(truth.cpu().numpy(), prediction.numpy())
            scored.append(ImageScore(index, confusion, loss.item(), MaskPreview.of(prediction)))
        return scored

    def score(self, split: Split, predictions: list[Any]) -> Evaluation:
        images = sorted((image for batch in predictions for image in batch), key=lambda image: image.position)
        confusion = Confusion.pooled(image.confusion for image in images)
        figures = segmentation_metrics(confusion, self.data.classes)
        losses, pixels = np.array([(image.loss, image.confusion.pixels.sum()) for image in images]).T

        def loss_of(kept: Any) -> dict[str, float]:
            return {"loss": float(losses[kept].sum() / max(pixels[kept].sum(), 1))}

        figures |= loss_of(slice(None))
        metrics = {name: figures[name] for name in self.metrics} | {"images": len(images)}

        def intervals(wanted: Collection[str]) -> Intervals:
            groups = self.groups(split)[[image.position for image in images]]
            confusions = [image.confusion for image in images]
            return segmentation_intervals(confusions, self.data.classes, groups) | intervals_of(loss_of, groups)

        def sections() -> list[Section]:
            worst = worst_images(images, self.data, self.data.splits[split], self._loader, self._colours)
            return [class_table(figures), confusions(confusion, self.data.classes), worst]

        return Evaluation(metrics, intervals, sections)
