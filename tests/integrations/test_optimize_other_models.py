"""`optimize` on other libraries' models."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from other_models import SHAPE, assert_same, outputs, randomised, twins

import swinkit
from swinkit.ops.cpu import builds
from swinkit.ops.cpu.builds import Feature
from swinkit.optimizing import plan_for

pytestmark = pytest.mark.skipif(plan_for("fp32", "cpu").kernel is None, reason="no kernel packs weights on this CPU")


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("int8", 0.15)])
def test_the_copy_gives_the_models_outputs_and_leaves_it_alone(family, precision, tolerance):
    plain, original = twins(family)
    fast = swinkit.optimize(original, precision)
    assert type(fast) is type(plain)
    sizes = [] if family.startswith("authors") else [(64, 96), (32, 48)]  # transformers stops shifting on a small map
    for size in *sizes, (64, 64):
        x = torch.randn(2, 3, *size)
        expected = outputs(plain, x)
        assert_same(outputs(fast, x), expected, tolerance)
    assert_same(original.state_dict().values(), plain.state_dict().values(), 0)
    assert not any("qkv" in name or "query" in name or "reduction" in name for name, _ in fast.named_parameters())


def test_the_copy_refuses_what_would_lose_its_weights(tmp_path):
    _, model = twins("swin")
    swinkit.patch(model)
    fast, x = swinkit.optimize(model, "int8"), torch.randn(1, 3, 64, 64)
    assert fast.eval().to("cpu") is fast
    for action in (
        lambda: pickle.dumps(fast),
        lambda: fast.save_pretrained(tmp_path),
        lambda: fast(x, output_attentions=True),
        lambda: fast(x.clone().requires_grad_()),
        lambda: copy.deepcopy(fast),
        lambda: swinkit.patch(fast),
        lambda: swinkit.optimize(fast),
        fast.train,
        fast.half,
    ):
        with pytest.raises(swinkit.SwinkitError, match="use the original"):
            action()


def test_bf16_through_torch_as_with_amx(monkeypatch):
    monkeypatch.setattr(builds, "cpu_features", lambda: Feature.AMX_BF16)
    plain, original = twins("swinv2")
    x = torch.randn(1, 3, 64, 64)
    found, expected = outputs(swinkit.optimize(original, "bf16"), x), outputs(plain, x)
    assert_same(found, expected, 0.1)
    assert not torch.allclose(found[0], expected[0], atol=1e-3)


def test_lora_is_merged_into_the_copy():
    _, model = twins("timm")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["qkv"], init_lora_weights=False))
    x = torch.randn(1, 3, 64, 64)
    assert_same(outputs(swinkit.optimize(model), x), outputs(model, x))


@pytest.mark.slow
def test_mask2former_patched_and_frozen():
    backbone = transformers.SwinConfig(
        **SHAPE | {"depths": [2] * 4, "num_heads": [1, 2, 2, 4]}, out_indices=[1, 2, 3, 4]
    )
    small = {"encoder_layers": 1, "decoder_layers": 2, "num_queries": 5, "dim_feedforward": 64}
    model = transformers.Mask2FormerForUniversalSegmentation(
        transformers.Mask2FormerConfig(backbone_config=backbone, **small)
    )
    randomised(model.model.pixel_level_module.encoder)
    x = torch.randn(1, 3, 96, 160)
    expected = model.eval()(x).masks_queries_logits
    assert len(swinkit.patch(model).taken) == 8
    assert_same([model(x).masks_queries_logits, swinkit.optimize(model)(x).masks_queries_logits], [expected] * 2, 1e-3)
