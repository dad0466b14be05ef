"""Small detectors, and images for them to learn."""

import torch

from swinkit.models import SwinConfig
from swinkit.models.heads import dense_config

SWIN = SwinConfig(width=8, depths=(1, 1, 1, 1), heads=(1, 1, 2, 2), window=(4, 4, 4, 4))
KINDS = [
    ("rcnn", False),
    ("rcnn", True),
    ("cascade", True),
    ("atss", False),
    ("reppoints-v2", False),
    ("sparse-rcnn", False),
]


def tiny_detector(head="rcnn", masks=False, backbone=SWIN, light=True, num_classes=2, **fields):
    small = {"width": 8, "max_detections": 10}
    if head == "sparse-rcnn":
        small |= {"proposals": 30, "stages": 2, "attention_heads": 2, "dynamic_width": 4, "mlp_width": 16}
    if head == "reppoints-v2":
        small |= {"corner_width": 8}
    if head in ("rcnn", "cascade"):
        small |= {"fc_width": 32, "mask_convs": 1, "proposals": 30, "mask_samples": 4}
    return dense_config(head, backbone, num_classes, light=light, masks=masks, **small | fields).build()


def scene(boxes, labels, size=(64, 80)):
    """An image with an ellipse in each box, in the channel of its label; and its target."""
    boxes, labels = torch.tensor(boxes, dtype=torch.float32).view(-1, 4), torch.tensor(labels, dtype=torch.int64)
    y, x = torch.meshgrid(torch.arange(size[0]) + 0.5, torch.arange(size[1]) + 0.5, indexing="ij")
    left, top, right, bottom = boxes[:, :, None, None].unbind(1)
    masks = ((2 * x - left - right) / (right - left)) ** 2 + ((2 * y - top - bottom) / (bottom - top)) ** 2 <= 1
    image = 0.1 * torch.randn(3, *size)
    image.index_add_(0, labels, 2.0 * masks)
    return image, {"boxes": boxes, "labels": labels, "masks": masks.to(torch.uint8)}


def random_boxes(count, extent=100, largest=50):
    corners = torch.rand(count, 2) * extent
    return torch.cat((corners, corners + 2 + torch.rand(count, 2) * largest), 1)


def plain_iou(a, b):
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)
