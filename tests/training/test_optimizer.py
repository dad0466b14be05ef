import pytest
import torch
from helpers import tiny_swin, tiny_vit, train_options

from swinkit.training.optimizer import Muon, Optimizer, _orthogonalise

BASE = {"lr": 1.0, "head_lr": 7.0, "weight_decay": 0.1, "head_weight_decay": 0.2, "layer_decay": 1.0}


def settings(model, total_batch=8, **options):
    """Each parameter's rate, decay and optimiser, by name."""
    groups = train_options(**BASE | options)
    optimizer = Optimizer(model, groups.tuning, groups.optimization, total_batch)
    found = {
        parameter: (group["lr"], group["weight_decay"], type(part).__name__)
        for part in optimizer.parts
        for group in part.param_groups
        for parameter in group["params"]
    }
    return {name: found[parameter] for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    "make", [lambda: tiny_swin(position="both"), lambda: tiny_swin(version=2), lambda: tiny_vit(distilled=True)]
)
def test_only_weight_matrices_decay(make):
    matrices = tuple(f"{layer}.weight" for layer in ("qkv", "proj", "fc1", "fc2", "reduction"))
    for name, (lr, decay, kind) in settings(make(), optimizer="muon").items():
        in_head = name.startswith("head")
        assert decay == (0.1 if name.endswith(matrices) else 0.2 if in_head and name.endswith("weight") else 0), name
        assert lr == (7 if in_head else 1)
        assert kind == ("Muon" if name.endswith(matrices) and "patch_embed" not in name else "AdamW")


def test_layer_decay_and_scaling_to_the_batch():
    rates = {name: lr for name, (lr, *_) in settings(tiny_swin(), 32, layer_decay=0.5, lr_batch=16).items()}
    layers = ["patch_embed.proj", "stages.0.blocks.0.mlp.fc1", "stages.0.blocks.1.norm1", "stages.1.downsample.norm"]
    layers += ["stages.1.blocks.0.attn.qkv", "stages.1.blocks.1.attn.qkv", "norm", "head"]
    assert [rates[f"{layer}.weight"] for layer in layers] == [1 / 16, 1 / 8, 1 / 4, 1 / 2, 1 / 2, 1, 2, 14]


def test_parameters_outside_the_backbone_get_the_head_rate():
    model = torch.nn.ModuleDict({"backbone": tiny_swin(num_classes=0), "decoder": torch.nn.Conv2d(32, 3, 1)})
    assert {name for name, (lr, *_) in settings(model).items() if lr == 7} == {"decoder.weight", "decoder.bias"}


@pytest.mark.parametrize("shape", [(12, 40), (40, 12)])
def test_muon_matches_torch(shape):
    ours, theirs = (torch.nn.Parameter(torch.ones(shape)) for _ in range(2))
    optimizers = [
        Muon([{"params": [ours], "lr": 0.1, "weight_decay": 0.3}]),
        torch.optim.Muon([theirs], lr=0.1, weight_decay=0.3, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(4):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, atol=0.008, rtol=0)  # torch's iterates in bf16; a step is about 0.02
    values = torch.linalg.svdvals(_orthogonalise(torch.randn(shape)))
    assert 0.6 < values.min() <= values.max() < 1.25
