"""Detection, as the training loop sees it."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from PIL.Image import Image
from torch import Tensor

from swinkit._device import pick_device
from swinkit._errors import SwinkitError
from swinkit._log import log
from swinkit.data.objects.annotations import Annotations, ObjectDataset
from swinkit.data.objects.augment import Augmentation
from swinkit.data.preprocess import ImageLoader
from swinkit.data.stream import Input
from swinkit.inference.options import RunOptions
from swinkit.inference.runner import Runner
from swinkit.models.heads.detection.detector import Detector
from swinkit.tasks.detect.defaults import (
    DEFAULT_HEAD,
    DatasetStats,
    detector_defaults,
    image_size,
    new_head,
    use_light_heads,
)
from swinkit.tasks.detect.examples import ScoredImages, TrainingImages
from swinkit.tasks.detect.finder import ObjectFinder
from swinkit.tasks.detect.inference import Detections, PreparedImage, detect, usual_factor
from swinkit.tasks.detect.intervals import detection_intervals
from swinkit.tasks.detect.metrics import score
from swinkit.tasks.detect.report import sections
from swinkit.tasks.detect.reuse_heads import reuse_heads
from swinkit.tasks.options import FlatOptions, TrainOptions
from swinkit.tasks.scale import ScaleChooser
from swinkit.tasks.starting import build_model, copy_backbone, starting_model
from swinkit.tasks.trainable import Evaluation, Examples, Split, TrainingTask
from swinkit.tasks.training_scale import with_training_scale


class Training(TrainingTask[ObjectDataset, Detector]):
    def __init__(self, data: ObjectDataset) -> None:
        super().__init__(data)
        self._stats = DatasetStats.of(data.annotations, self.data.splits["train"])
        classes = f"{len(data.classes):,} class{'es' * (len(data.classes) > 1)}"
        self.summary = f"{len(data.annotations.labels):,} objects of {classes}{', with masks' * self._stats.masks}"

    def annotations(self, run_format: int) -> bytes:
        return _digest(self.data.annotations)

    def new_model(self, options: FlatOptions) -> Detector:
        start = starting_model(options, self.data.splits["train"])
        stats, on_cpu = self._stats, pick_device(options.device).type == "cpu"
        old = start if isinstance(start, Detector) else None
        size = options.size or (old.preprocessing.size if old else image_size(stats, options, on_cpu))
        if old is None:
            light = use_light_heads(stats, on_cpu)
            config = new_head(start.config.backbone, stats, options.head or DEFAULT_HEAD, size, light)
        elif options.head and options.head != old.config.head:  # one that fits the old pyramid
            config = new_head(old.config.backbone, stats, options.head, size, light=old.config.norm)
            config = replace(config, width=old.config.width)
        else:
            config = old.config
        if stats.masks and not config.finds_masks:
            log.warning(f"The {config.head} head finds no masks, so it learns only the data's boxes.")
        config = replace(
            config.with_room_for(stats.most_objects),
            num_classes=len(self.data.classes),
            masks=stats.masks and config.finds_masks,
            width=options.head_width or config.width,
        )
        model = build_model(config)
        model.labels = self.data.classes
        preprocessing, train = replace(start.preprocessing, size=size, resize=None), self.data.splits["train"]
        sizes, is_aerial = self.data.annotations.sizes[train.rows], options.augment == "aerial"
        model.preprocessing = with_training_scale(preprocessing, train, sizes, usual_factor, is_aerial)
        if not options.scratch:
            copy_backbone(start, model)
            if old and old.source and reuse_heads(old, model):  # a preset has no source, and its heads are fresh
                model.source = old.source
        return model

    def defaults(self, options: FlatOptions, model: Detector, device: torch.device) -> FlatOptions:
        kinds = ("box", "mask") if model.config.masks else ("box",)
        self.metrics = [f"{kind}_{name}" for kind in kinds for name in ("ap", "ap50", "ap75")]
        return detector_defaults(options, model, self._stats, device.type == "cpu")

    def prepare(self, options: TrainOptions, model: Detector, device: torch.device) -> Mapping[Split, Examples]:
        data, loader, regularization = self.data, ImageLoader(model.preprocessing), options.regularization
        augmentation = Augmentation(
            kind=regularization.augment,
            preprocessing=model.preprocessing,
            scales=regularization.scales,
            crop_scale=regularization.crop_scale,
            magnitude=regularization.rand_augment,
            masks=model.config.masks,
        )
        self._chooser = ScaleChooser(
            model, model.preprocessing, partial(usual_factor, model.preprocessing), can_try_both=True
        )
        self._splits = {split: ScoredImages(split, data, loader, self._chooser) for split in self.counts}
        return self._splits | {"train": TrainingImages(data.splits["train"], data.annotations, loader, augmentation)}

    def loss(self, model: Detector, batch: Any) -> Tensor:
        return torch.stack(list(model.losses(*batch).values())).sum()

    def predict(self, model: Detector, batch: Any) -> list[tuple[int, Detections]]:
        whole = {index: image for image, index in batch if isinstance(image, PreparedImage)}
        found = dict(zip(whole, detect(model, list(whole.values())), strict=True))
        found |= {index: self._detect_in_scene(model, split, index) for split, index in batch if index not in whole}
        if None in found.values():
            raise SwinkitError("The model's output is not finite. Lower --lr and --head-lr, or try --precision fp32.")
        return list(cast(dict[int, Detections], found).items())

    def _detect_in_scene(self, model: Detector, split: Split, index: int) -> Detections:
        images, device = self._splits[split], next(model.parameters()).device
        finder = ObjectFinder(Runner(model, RunOptions(device, workers=0)), keeps_limit=True)
        finder.chooser = self._chooser  # shared, so that each choice is logged only once
        (outcome,) = finder.run([Input(images.samples[index])], lambda _: images.open(index))
        return outcome.unwrap()

    def score(self, split: Split, predictions: list[Any]) -> Evaluation:
        indices, found = zip(*sorted(pair for batch in predictions for pair in batch), strict=True)
        images = self._splits[split]
        truth = [images.objects(index) for index in indices]
        scores = score(truth, found, self.data.classes)

        def look_up(row: int, long_side: int) -> tuple[str, Image]:
            return images.samples.name(indices[row]), images.picture(indices[row], long_side)

        metrics = {name: scores.figures[name] for name in self.metrics} | {"images": len(found)}
        intervals = partial(detection_intervals, scores, self.groups(split)[list(indices)])
        return Evaluation(metrics, intervals, lambda: sections(scores, truth, found, look_up))


def _digest(annotations: Annotations) -> bytes:
    digest = hashlib.sha256(annotations.packed)
    for column in annotations.boxes, annotations.labels, annotations.crowd, annotations.difficult, annotations.starts:
        digest.update(column.astype("<f8").tobytes())
    return digest.digest()
