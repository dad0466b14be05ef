"""A backbone, a feature pyramid and a head that finds objects."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from swinkit.models.backbones.base import Backbone
from swinkit.models.detection.atss import ATSSHead
from swinkit.models.detection.boxes import Detections, Target, have_area
from swinkit.models.detection.config import DetectorConfig
from swinkit.models.detection.masks import paste_masks
from swinkit.models.detection.neck import FPNBackbone, Neck
from swinkit.models.detection.rcnn import RCNNHead
from swinkit.models.network import DenseNetwork
from swinkit.models.pyramid import Pyramid
from swinkit.models.validation import require

Images = Tensor | Sequence[Tensor]
Sizes = Tensor | Sequence[Sequence[int]] | None

MIN_SCORE = 0.05


class Detector(DenseNetwork):
    """Takes a normalised NCHW batch or a list of CHW images. Classes count from 0, and boxes are xyxy pixels.

    `sizes` holds each image's height and width before it was padded, at the right and bottom, to fit the batch.
    """

    task = "detect"
    config: DetectorConfig

    def __init__(self, config: DetectorConfig, backbone: Backbone | None = None) -> None:
        super().__init__(config)
        self.backbone = backbone or config.backbone.build()
        self.pyramid = Pyramid(config.backbone)
        self.neck = Neck(self.pyramid, config)
        self.head = (ATSSHead if config.head == "atss" else RCNNHead)(config, self.neck.strides)
        self.flat_outputs = ("boxes", "scores", "labels", "images", *(("masks",) if config.masks else ()))
        # Layers that feed only unused pyramid levels get no gradient, so DistributedDataParallel needs them frozen.
        norms = [self.backbone.get_submodule(name) for name in self.backbone.feature_only_layers()]
        for layer in (self.pyramid.upsamplers() or norms)[: self.neck.skipped]:
            layer.requires_grad_(False)

    def features(self, x: Tensor) -> list[Tensor]:
        """The NCHW maps that the neck is given, finest first."""
        return self.pyramid(self.backbone.features(x), x.shape[2:])

    def fpn_backbone(self) -> FPNBackbone:
        """This model's backbone and feature pyramid, not a copy, in the form that torchvision's detectors take."""
        return FPNBackbone(self.backbone, self.pyramid, self.neck)

    def forward(
        self,
        x: Images,
        sizes: Sizes = None,
        *,
        min_score: float = MIN_SCORE,
        max_detections: int | None = None,
        paste: bool = True,
    ) -> list[dict[str, Tensor]]:
        """For each image, best first: `boxes`, `scores`, `labels` and, from a model that has them, `masks`.

        Masks are bool (N, height, width) or, without `paste`, probabilities (N, 28, 28) over each box.
        An image whose features are not finite gives a detection that scores NaN, so as not to pass for empty.
        """
        x, sizes = _batch(x, sizes)
        found = self._detect(x, sizes, min_score, max_detections)
        results = []
        for image, size in enumerate(sizes.long().tolist()):
            own = found.images == image
            result = {name: getattr(found, name)[own] for name in self.flat_outputs if name != "images"}
            if paste and self.config.masks:
                result["masks"] = paste_masks(result["masks"], result["boxes"], size)
            results.append(result)
        return results

    def flat(
        self, x: Tensor, *, min_score: float | Tensor = MIN_SCORE, max_detections: int | None = None
    ) -> tuple[Tensor, ...]:
        """A whole batch's detections as the tensors that `flat_outputs` names, masks unpasted. This is what exports."""
        found = self._detect(x, _whole(x), min_score, max_detections)
        return tuple(getattr(found, name) for name in self.flat_outputs)

    def losses(self, x: Images, sizes: Sizes, targets: Sequence[Target]) -> dict[str, Tensor]:
        """Terms to sum. A target has `boxes` and `labels`, and may have `masks` (N, H, W), blank where unknown."""
        x, sizes = _batch(x, sizes)
        require(len(targets) == len(x), f"{len(x)} images need as many targets, not {len(targets)}")
        targets = [_checked(*pair, self.config.num_classes) for pair in zip(targets, sizes.tolist(), strict=True)]
        return self.head.losses(self.neck(self.features(x)), sizes, targets)

    def _detect(self, x: Tensor, sizes: Tensor, min_score: float | Tensor, max_detections: int | None) -> Detections:
        limit = self.config.max_detections if max_detections is None else max_detections
        if not isinstance(min_score, Tensor):  # an export holds it as one
            require(0 <= min_score <= 1, f"min_score must be from 0 to 1, not {min_score}")
        require(limit >= 1, f"max_detections must be at least 1, not {limit}")
        levels = self.neck(self.features(x))
        return _with_failures(self.head(levels, sizes, min_score, limit), levels[0])


def _with_failures(found: Detections, finest: Tensor) -> Detections:
    """The finest level is made from all the others, so it shows any overflow."""
    failed = (~finest.mean((1, 2, 3), dtype=torch.float32).isfinite()).nonzero()[:, 0]

    def longer(rows: Tensor, value: float = 0) -> Tensor:
        return torch.cat((rows, rows.new_full((failed.shape[0], *rows.shape[1:]), value)))

    boxes, scores, labels, images, masks = found
    masks = None if masks is None else longer(masks)
    return Detections(longer(boxes), longer(scores, torch.nan), longer(labels), torch.cat((images, failed)), masks)


def _batch(x: Images, sizes: Sizes) -> tuple[Tensor, Tensor]:
    if not isinstance(x, Tensor):
        require(len(x) > 0 and all(image.ndim == 3 for image in x), "a list must hold one or more CHW images")
        shapes = [image.shape[1:] for image in x]
        height, width = (max(sides) for sides in zip(*shapes, strict=True))
        x = torch.stack([F.pad(image, (0, width - image.shape[2], 0, height - image.shape[1])) for image in x])
        sizes = shapes if sizes is None else sizes
    require(x.ndim == 4, f"a batch must be NCHW, not of shape {tuple(x.shape)}")
    if sizes is None:
        return x, _whole(x)
    sizes = torch.as_tensor(sizes, dtype=torch.float32, device=x.device)
    require(sizes.shape == (len(x), 2), f"sizes needs a height and a width for each of {len(x)} images")
    return x, sizes


def _whole(x: Tensor) -> Tensor:
    """The sizes (B, 2) of images that fill their batch."""
    return torch.stack([x.new_full(x.shape[:1], side, dtype=torch.float32) for side in x.shape[2:]], 1)


def _checked(target: Target, size: list[float], num_classes: int) -> Target:
    """Boxes without area would make the losses NaN, and a label of `num_classes` would train as background."""
    boxes, labels = target["boxes"].as_subclass(Tensor).float().reshape(-1, 4), target["labels"].long()
    checked = {"boxes": boxes, "labels": labels}
    if "masks" in target and len(boxes):
        checked["masks"] = masks = target["masks"].as_subclass(Tensor)
        covers = masks.ndim == 3 and masks.shape[1] >= size[0] and masks.shape[2] >= size[1]
        require(covers, f"a target's masks must be (N, H, W) and as large as its image, not {tuple(masks.shape)}")
    require(all(len(rows) == len(boxes) for rows in checked.values()), "a target needs one label, or mask, a box")
    require(bool((have_area(boxes) & boxes.isfinite().all(1)).all()), "a target's boxes must be xyxy and have area")
    require(bool(((labels >= 0) & (labels < num_classes)).all()), f"labels must be from 0 to {num_classes - 1}")
    return checked
