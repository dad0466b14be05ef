"""Small models for tests."""

from itertools import islice

import torch

from swinkit.inference.streams import start
from swinkit.models import Dinov2Config, ResNetConfig, SwinConfig, ViTConfig, build
from swinkit.tasks.options import FlatOptions


def randomise(model):
    """Random values everywhere. Fresh weights hide bugs: biases are zero, norms one, and V2's blocks the identity."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or "table" in name or "logit_scale" in name:
                parameter.add_(0.3 * torch.randn_like(parameter))
            else:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
    return model


def with_statistics(model):
    """Fresh batch norms have a mean of 0 and a variance of 1, which would hide a loss or a swap of either."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean.normal_(std=0.3)
            module.running_var.uniform_(0.5, 2)
            module.num_batches_tracked.fill_(2**40 + 1)
    return model


def tiny_swin(**fields):
    defaults = {"width": 16, "depths": (2, 2), "heads": (2, 4), "window": (4, 4), "image_size": (32, 32)}
    return randomise(build(SwinConfig(**{"num_classes": 5, **defaults, **fields}))).eval()


def tiny_vit(**fields):
    defaults = {"width": 24, "depth": 2, "heads": 3, "patch_size": 8, "image_size": (32, 32)}
    return randomise(build(ViTConfig(**{"num_classes": 5, **defaults, **fields}))).eval()


def tiny_dinov2(**fields):
    defaults = {"width": 24, "depth": 2, "heads": 3, "patch_size": 7, "image_size": (35, 35), "registers": 2}
    return randomise(build(Dinov2Config(**{"num_classes": 5, **defaults, **fields}))).eval()


def tiny_resnet(**fields):
    defaults = {"width": 4, "depths": (2, 1), "image_size": (32, 32)}
    return with_statistics(randomise(build(ResNetConfig(**{"num_classes": 5, **defaults, **fields})))).eval()


def train_options(**given):
    """Typed groups, with stand-ins for the defaults that a run would work out."""
    rates = {"lr": 1.0, "head_lr": 1.0, "head_weight_decay": 0.0, "warmup_epochs": 0, "drop_path": 0.0}
    run = {"task": "classify", "size": (8, 8), "epochs": 1, "batch_size": 1, "val_fraction": 0.2, "metric": "top1"}
    return FlatOptions(**given).with_defaults(**rates, **run, device="cpu", precision="fp32", workers=0).grouped()


def stop_after(count, verb, *args, **options):
    """Interrupt `predict` or `embed` after so many results."""
    results = start(verb, *args, **options).results
    assert len(list(islice(results, count))) == count
    results.close()
