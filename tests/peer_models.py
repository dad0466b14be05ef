"""Small models from other libraries, with random weights, and helpers that compare ours with them."""

import timm
import torch
import torchvision
import transformers
from helpers import randomise, with_statistics
from torchvision.models import swin_transformer

SWIN = {"embed_dim": 8, "depths": (2, 2, 2), "num_heads": (1, 2, 4)}


def timm_swin(version=1, **arguments):
    name = "swinv2_tiny_window8_256" if version == 2 else "swin_tiny_patch4_window7_224"
    return _ready(timm.create_model(name, **{"img_size": 64, "window_size": 4, "num_classes": 5, **SWIN, **arguments}))


def timm_vit(distilled=False, **arguments):
    name = "deit_tiny_distilled_patch16_224" if distilled else "vit_tiny_patch16_224"
    defaults = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2, "num_classes": 5}
    return _ready(timm.create_model(name, **defaults | arguments))


def torchvision_swin(version=1, window=4):
    v2 = {"block": swin_transformer.SwinTransformerBlockV2, "downsample_layer": swin_transformer.PatchMergingV2}
    arguments = {"patch_size": [4, 4], "window_size": [window] * 2, "num_classes": 5, **SWIN}
    return _ready(swin_transformer.SwinTransformer(**arguments, **(v2 if version == 2 else {})))


def torchvision_vit():
    return _ready(torchvision.models.VisionTransformer(32, 8, 2, 2, 128, 200, num_classes=5))


def transformers_swin(kind="SwinForImageClassification", **arguments):
    kind = getattr(transformers, kind)
    return _ready(kind(kind.config_class(**{"image_size": 64, "window_size": 4, "num_labels": 5, **SWIN, **arguments})))


def transformers_vit(kind="ViTForImageClassification", **arguments):
    kind = getattr(transformers, kind)
    defaults = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 50}
    return _ready(kind(kind.config_class(image_size=32, patch_size=8, num_labels=5, **defaults | arguments)))


def transformers_upernet(backbone=(), **arguments):
    swin = {"window_size": 4, **SWIN, **dict(backbone)}
    swin.setdefault("out_features", [f"stage{stage + 1}" for stage in range(len(swin["depths"]))])
    arguments = {"hidden_size": 12, "auxiliary_channels": 6, "num_labels": 5, **arguments}
    config = transformers.UperNetConfig(backbone_config=transformers.SwinConfig(**swin), **arguments)
    return _ready(transformers.UperNetForSemanticSegmentation(config))


def _ready(model):
    return with_statistics(randomise(model)).eval()


def images(height, width=None, channels=3):
    return torch.randn(2, channels, height, width or height, generator=torch.Generator().manual_seed(1))


def saved(state, path):
    torch.save(state, path)
    return path


@torch.no_grad()
def assert_same_logits(ours, peer, x, **arguments):
    theirs = peer(x, **arguments)
    theirs = getattr(theirs, "logits", theirs)
    assert (theirs[0] - theirs[1]).abs().max() > 1e-3, "the logits do not depend on the image"
    torch.testing.assert_close(ours(x), theirs, atol=1e-4, rtol=0)
