"""ResNet's state dicts: the config that the shapes imply."""

import torch

from swinkit._validation import from_fields
from swinkit.models import ResNetConfig
from swinkit.weights.checkpoint import Unusable
from swinkit.weights.state_dicts.layout import Layout, same
from swinkit.weights.state_dicts.source import MissingTensor, Renamed, vote

RESNET_BLOCK = same("conv1", "bn1", "conv2", "bn2", "conv3", "bn3", "downsample.0", "downsample.1")


class ResNetLayout(Layout):
    our_block = "stages.{s}.blocks.{b}"
    marker = ".bn2."
    max_stages = 4

    def infer_config(self, renamed: Renamed) -> ResNetConfig:
        state = renamed.state
        stem = state.get("stem.conv.weight")
        if stem is None or stem.ndim != 4 or not stem.numel():
            raise MissingTensor("stem.conv.weight")
        if not any(".conv3." in key for key in state):
            raise Unusable("it has the basic blocks of ResNet-18 and -34. swinkit reads ResNet-50 and deeper ones.")
        for key in [key for key in state if key.endswith(".running_mean")]:  # files from before torch 0.4 have none
            state.setdefault(key.replace("running_mean", "num_batches_tracked"), torch.tensor(0))
        fields = {
            "in_channels": stem.shape[1],
            "width": len(stem),
            "depths": [renamed.count(rf"stages\.{s}\.blocks\.(\d+)\.") for s in range(renamed.count(r"stages\.(\d+)"))],
            "num_classes": vote(state, r"head\.weight") or vote(state, r"head\.bias") or 0,
        }
        if not renamed.source.metadata.fields:
            renamed.assumptions.append("that its 3 x 3 convolutions have the strides, unlike those of Caffe's ResNets")
        return from_fields(ResNetConfig, fields | renamed.source.metadata.fields)
