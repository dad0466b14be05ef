"""Mask R-CNN on Swin-T beside torchvision's on timm's Swin-T: `python benchmarks/detection.py`.

Both have the paper's widths, 80 classes and random weights. Each scores 1,000 proposals, passes one class of each to
NMS, and pastes 100 masks into the image.
"""

import argparse
from collections import OrderedDict
from functools import partial

import timm
import torch
from cpu import machine, own_precisions, print_rows, race
from torch import Tensor, nn
from torchvision.models.detection import MaskRCNN
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool

import swinkit

SIZE, CLASSES, WIDTH, PROPOSALS, DETECTIONS = (800, 1216), 80, 256, 1000, 100


class TimmBackbone(nn.Module):
    """With a norm on each stage's output, as the paper has. The maps stay channels last, which is faster."""

    out_channels = WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.swin = timm.create_model("swin_tiny_patch4_window7_224", img_size=SIZE, features_only=True)
        channels = self.swin.feature_info.channels()
        self.norms = nn.ModuleList(nn.LayerNorm(count) for count in channels)
        self.fpn = FeaturePyramidNetwork(channels, WIDTH, LastLevelMaxPool())

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        maps = [norm(tokens).permute(0, 3, 1, 2) for norm, tokens in zip(self.norms, self.swin(x), strict=True)]
        return self.fpn(OrderedDict((str(index), level) for index, level in enumerate(maps)))


def favour_one_class(layer: nn.Linear) -> None:
    """A fresh detector scores no class above the threshold, and with no threshold NMS would get 80,000 boxes."""
    layer.weight *= 0.1
    layer.bias[1] = 5


def ours() -> nn.Module:
    model = swinkit.create("mask_rcnn_swin_t").eval()
    favour_one_class(model.head.stages[0].classes)
    return model


def theirs() -> nn.Module:
    """At its fastest: with channels-last weights, and the fused attention that TIMM_FUSED_ATTN=2 selects."""
    model = MaskRCNN(TimmBackbone(), CLASSES + 1, min_size=min(SIZE), max_size=max(SIZE)).eval()
    favour_one_class(model.roi_heads.box_predictor.cls_score)
    for module in model.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = True
    return model.to(memory_format=torch.channels_last)


def detect(model: nn.Module, class_layer: nn.Module, image: Tensor) -> None:
    """Run the model, and check that it did the agreed work."""
    scores = []
    with class_layer.register_forward_hook(lambda _, __, logits: scores.append(logits[:PROPOSALS].softmax(1))):
        (found,) = model([image])
    assert (torch.cat(scores) > 0.05).sum(1).tolist() == [1] * PROPOSALS
    assert found["masks"].shape[0] == DETECTIONS and found["masks"].shape[-2:] == SIZE


@torch.inference_mode()
def speed(rounds: int) -> None:
    image, model, peer = torch.rand(3, *SIZE), ours(), theirs()
    own = {"fp32": model} | {f"optimized {name}": swinkit.optimize(model, name) for name in own_precisions()}
    calls = {
        name: partial(detect, each, getattr(each, "model", each).head.stages[0].classes, image)
        for name, each in own.items()
    }
    against = {"torchvision on timm": partial(detect, peer, peer.roi_heads.box_predictor.cls_score, image)}
    print(machine())
    print_rows(race("Mask R-CNN, Swin-T, 800 x 1216", calls, against, rounds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    torch.manual_seed(0)
    speed(parser.parse_args().rounds)
