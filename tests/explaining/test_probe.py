"""The maps on the token grids, against transformers and closed forms."""

import numpy as np
import pytest
import torch
import transformers
from helpers import randomise, tiny_swin, tiny_vit

import swinkit
from swinkit.explaining.probe import Probe


def with_peer(tmp_path, name, **fields):
    config = getattr(transformers, f"{name}Config")(num_labels=5, attn_implementation="eager", **fields)
    suffix = "WithTeacher" * (name == "DeiT")
    peer = randomise(getattr(transformers, f"{name}ForImageClassification{suffix}")(config)).eval()
    peer.save_pretrained(tmp_path)
    return swinkit.load(tmp_path), peer


def brute_force(attn, x, row, column):
    """One query's weights on the map's tokens, averaged over heads, from the paper's definitions."""
    height, width, channels = x.shape
    size, shifts = attn.window.size, attn.window.shifts(height, width)
    qkv, _, table, scale = attn.operands()
    padded = torch.nn.functional.pad(x, (0, 0, 0, -width % size, 0, -height % size))
    q, k, _ = torch.nn.functional.linear(padded, *qkv).unflatten(-1, (3, attn.heads, -1)).unbind(2)
    keys = [
        (r, c)
        for r, c in np.ndindex(*padded.shape[:2])
        if ((r - shifts[0]) // size, (c - shifts[1]) // size)
        == ((row - shifts[0]) // size, (column - shifts[1]) // size)
    ]
    logits = []
    for r, c in keys:
        if scale is None:
            logit = (q[row, column] * k[r, c]).sum(-1) / (channels / attn.heads) ** 0.5
        else:
            logit = torch.cosine_similarity(q[row, column], k[r, c], dim=-1) * scale
        logits.append(logit + table[(row - r + size - 1) * (2 * size - 1) + column - c + size - 1])
    weights = torch.zeros(padded.shape[:2])
    weights[tuple(zip(*keys, strict=True))] = torch.stack(logits).softmax(0).mean(1)
    return weights[:height, :width]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("height", "width", "keep_shift"), [(45, 70, False), (13, 50, False), (13, 50, True)])
@torch.no_grad()
def test_window_attention_matches_brute_force(version, height, width, keep_shift):
    model, x = tiny_swin(version=version, keep_shift=keep_shift), torch.randn(4, 3, height, width)
    points = [(0, 0), (width - 1, height - 1), (width // 2, height // 2), (width - 1, 3)]
    readings, inputs = Probe(model, attention=True).read(x, None, points), {}
    for stage in model.stages:
        for block in stage.blocks:
            block.attn.register_forward_pre_hook(lambda attn, given: inputs.update({attn: given[0]}))
    model(x)
    for image, ((across, down), reading) in enumerate(zip(points, readings, strict=True)):
        assert [(found.stage, found.block) for found in reading.attention] == [(0, 0), (0, 1), (1, 0), (1, 1)]
        for found in reading.attention:
            attn, stride = model.stages[found.stage].blocks[found.block].attn, 4 * 2**found.stage
            expected = brute_force(attn, inputs[attn][image], down // stride, across // stride)
            np.testing.assert_allclose(found.weights.values, expected, atol=1e-5)


def test_shifted_attention_matches_transformers(tmp_path):
    shape = {"image_size": 40, "embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 4}
    (model, peer), x = with_peer(tmp_path, "Swin", **shape), torch.randn(1, 3, 40, 40)
    windows = peer(x, output_attentions=True).attentions[0].detach().mean(1)  # (9, 16, 16), of the shifted block
    # Token (9, 4) is rolled by 2 to (7, 2): the last row of the first window in the second row of windows.
    expected = torch.zeros(12, 12)
    expected[6:10, 2:6] = windows[3, 3 * 4 + 2].view(4, 4)
    (reading,) = Probe(model, attention=True).read(x, None, [(4 * 4, 9 * 4)])
    np.testing.assert_allclose(reading.attention[1].weights.values, expected[:10, :10], atol=1e-5)


@pytest.mark.parametrize(("name", "prefix"), [("ViT", 1), ("DeiT", 2)])
def test_rollout_matches_the_product_of_transformers_attention_matrices(tmp_path, name, prefix):
    shape = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 3, "intermediate_size": 96}
    model, peer = with_peer(tmp_path, name, image_size=32, patch_size=8, **shape)
    x, flow = torch.randn(2, 3, 32, 32), torch.eye(16 + prefix)
    for attention in peer(x, output_attentions=True).attentions:
        flow = (attention.detach().mean(1) + torch.eye(16 + prefix)) / 2 @ flow
    ours = [reading.rollout.values for reading in Probe(model, attention=False).read(x, None, [])]
    np.testing.assert_allclose(ours, flow[:, :prefix, prefix:].mean(1).view(2, 4, 4), atol=1e-6)


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("version", [1, 2])
@torch.no_grad()
def test_swin_heat_is_the_contribution_of_each_token_to_the_logit(version, multi_label):
    model, x = tiny_swin(version=version), torch.randn(3, 3, 37, 50)
    model.multi_label = multi_label
    weight = model.head.weight - (0 if multi_label else model.head.weight.mean(0))
    shares = model.norm(model.features(x)[-1].permute(0, 2, 3, 1)) @ weight.T / (5 * 7)
    for index in (None, 3):
        for image, reading in enumerate(Probe(model, attention=False).read(x, index, [])):
            assert reading.class_index == (model(x)[image].argmax() if index is None else index)
            np.testing.assert_allclose(reading.heat.values, shares[image, ..., reading.class_index].relu(), atol=1e-6)


@pytest.mark.parametrize("distilled", [False, True])
@torch.no_grad()
def test_vit_heat_is_the_sensitivity_of_the_logit_to_each_value_vector(distilled):
    """By finite differences in float64, with the final norm's standard deviation held constant."""
    model, x = tiny_vit(distilled=distilled).double(), torch.randn(1, 3, 20, 30, dtype=torch.float64)
    probe, divisor, scale = (
        Probe(model, attention=False),
        [],
        torch.ones(model.config.prefix + 3 * 4, 72, dtype=torch.float64),
    )

    def held(norm, given, _):
        centred = given[0] - given[0].mean(-1, keepdim=True)
        divisor.append((centred.square().mean(-1, keepdim=True) + norm.eps).sqrt())
        return centred / divisor[0] * norm.weight + norm.bias

    logits = model(x)[0]
    model.norm.register_forward_hook(held)
    model.blocks[-1].attn.qkv.register_forward_hook(lambda layer, given, qkv: qkv * scale)
    before, losses = model(x)[0], []
    for token in range(model.config.prefix, len(scale)):
        scale[token, 48:] = 1 - 1e-6
        losses.append((before - model(x)[0]) / 1e-6)
        scale[token] = 1
    losses = torch.stack(losses).view(3, 4, 5)
    for index in range(5):
        (reading,) = probe.read(x, index, [])
        np.testing.assert_allclose(reading.heat.values, (losses[..., index] - losses.mean(-1)).relu(), atol=1e-5)
        np.testing.assert_allclose(reading.logits, logits, atol=1e-5)
