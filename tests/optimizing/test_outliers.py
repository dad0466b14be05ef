"""Layers whose channels differ too much in size stay in fp32."""

import pytest
import torch
from helpers import tiny_resnet, tiny_swin

import swinkit
from swinkit.optimizing import outliers


def enlarge(producer, consumer, row, column):
    """Make one channel 300 times larger and its reader's weights as much smaller."""
    producer.weight[row] *= 300
    producer.bias[row] = 300
    consumer.weight[:, column] /= 300


def enlarge_in_stream(stage):
    stage.blocks[0].norm2.weight[3] *= 300
    for layer in (stage.blocks[1].attn.qkv, stage.blocks[1].mlp.fc1):
        layer.weight[:, 3] /= 300


OUTLIERS = {
    "qkv": lambda block: enlarge(block.norm1, block.attn.qkv, 3, 3),
    "proj": lambda block: enlarge(block.attn.qkv, block.attn.proj, -1, -1),
    "fc1": lambda block: enlarge(block.norm2, block.mlp.fc1, 3, 3),
    "fc2": lambda block: enlarge(block.mlp.fc1, block.mlp.fc2, 3, 3),
}


def wide_layers(fast, stage=0):
    blocks = fast.model.stages[stage].blocks[0].packed.precisions
    return [(i, name) for i, block in enumerate(blocks) for name, kind in block._asdict().items() if kind == "fp32"]


def error(fast, model):
    x = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    return max(
        (ours - exact).norm() / exact.norm() for ours, exact in zip(fast.features(x), model.features(x), strict=True)
    )


@pytest.mark.parametrize("version", [1, 2])
def test_ordinary_weights_are_all_int8(int8, version):
    fast = swinkit.optimize(tiny_swin(version=version), "int8")
    assert wide_layers(fast, 0) == wide_layers(fast, 1) == []
    assert fast.model.stages[1].downsample.packed.precision == "int8"


@torch.no_grad()
@pytest.mark.parametrize("layer", [*OUTLIERS, "merging"])
def test_only_the_layer_that_reads_an_outlier_channel_stays_fp32(int8, layer, monkeypatch):
    model = tiny_swin()
    if layer == "merging":
        enlarge(model.stages[1].downsample.norm, model.stages[1].downsample.reduction, 3, 3)
    else:
        OUTLIERS[layer](model.stages[0].blocks[1])
    fast = swinkit.optimize(model, "int8")
    assert wide_layers(fast) == ([] if layer == "merging" else [(1, layer)])
    assert (fast.model.stages[1].downsample.packed.precision == "fp32") == (layer == "merging")
    assert error(fast, model) < 0.04

    monkeypatch.setattr(outliers, "MAX_IMBALANCE", float("inf"))
    assert error(swinkit.optimize(model, "int8"), model) > 0.08


@torch.no_grad()
def test_an_outlier_in_v2s_residual_stream_is_followed(int8):
    model = tiny_swin(version=2)
    enlarge_in_stream(model.stages[0])
    assert wide_layers(swinkit.optimize(model, "int8")) == [(1, "qkv"), (1, "fc1")]


def test_a_resnets_layers_that_read_an_outlier_channel_stay_in_fp32(int8):
    """ReLU commutes with a positive factor, so the model computes the same after this change."""
    model, x = tiny_resnet(width=16, depths=(2,)), torch.randn(2, 3, 32, 32)
    first = model.stages[0].blocks[0]
    with torch.no_grad():
        model.stem.norm.weight[0] *= 300
        model.stem.norm.bias[0] *= 300
        for conv in first.conv1, first.downsample[0]:
            conv.weight[:, 0] /= 300
        fast, exact = swinkit.optimize(model, "int8"), model(x)
    precisions = [layer.packed.precision for layer in fast.model.stages.modules() if hasattr(layer, "packed")]
    assert precisions == ["fp32", "int8", "int8", "fp32", "int8", "int8", "int8"]
    assert (fast(x) - exact).norm() < 0.02 * exact.norm()
