"""DINOv2 and ResNet, read from and written for the other libraries, whose own classes are the oracle."""

import copy
import json

import pytest
import timm
import torch
import torchvision
import transformers
from helpers import randomise, tiny_dinov2, tiny_resnet, with_statistics
from peer_models import assert_same_logits, images, saved
from PIL import Image
from timm.models._hub import save_for_hf
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.resnet import BasicBlock, Bottleneck

import swinkit
from swinkit import SwinkitError
from swinkit.models import ResNetConfig
from swinkit.models.costs import model_costs
from swinkit.models.network import meta_model
from swinkit.weights import PRESETS


def ready(model):
    return with_statistics(randomise(model)).eval()


def transformers_dinov2(kind, **arguments):
    kind = getattr(transformers, kind)
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 35, "patch_size": 7}
    return ready(kind(kind.config_class(num_labels=5, **sizes | arguments)))


def timm_dinov2(registers):
    sizes = {"img_size": 35, "patch_size": 7, "embed_dim": 24, "depth": 2, "num_heads": 3, "num_classes": 5}
    return ready(timm.create_model(f"vit_small_patch14{'_reg4' * registers}_dinov2", dynamic_img_size=True, **sizes))


def transformers_resnet(kind="ResNetForImageClassification", **arguments):
    sizes = {"embedding_size": 4, "hidden_sizes": [16, 32, 64], "depths": [2, 1, 2], "num_labels": 5}
    return ready(getattr(transformers, kind)(transformers.ResNetConfig(**sizes | arguments)))


def timm_resnet():
    return ready(timm.create_model("resnet50", layers=(1, 2, 1, 1), num_classes=5))


@pytest.mark.parametrize("family", ["Dinov2", "Dinov2WithRegisters"])
def test_transformers_dinov2_at_any_size(tmp_path, family):
    peer = transformers_dinov2(f"{family}ForImageClassification")
    peer.save_pretrained(tmp_path / "folder")
    for source, overrides in (tmp_path / "folder", {}), (saved(peer.state_dict(), tmp_path / "bare.pth"), {"heads": 3}):
        model = swinkit.load(source, **overrides)
        for size in (35, 35), (21, 21), (28, 56):
            assert_same_logits(model, peer, images(*size))


@pytest.mark.parametrize("family", ["Dinov2", "Dinov2WithRegisters"])
def test_dinov2_without_a_head_gives_the_class_token_and_the_patches(tmp_path, caplog, family):
    peer, x = transformers_dinov2(f"{family}Model"), images(21, 42)
    peer.save_pretrained(tmp_path)
    model, theirs = swinkit.load(tmp_path), peer(x)
    torch.testing.assert_close(model(x), theirs.pooler_output, atol=1e-4, rtol=0)
    patches = model.features(x)[0].flatten(2).mT
    torch.testing.assert_close(patches, theirs.last_hidden_state[:, -18:], atol=1e-4, rtol=0)
    assert "mask_token" not in caplog.text


@pytest.mark.parametrize("registers", [False, True])
def test_timm_dinov2_at_any_size(tmp_path, registers):
    peer = timm_dinov2(registers)
    save_for_hf(peer, tmp_path, model_args={"img_size": 35, "num_heads": 3})
    for size in (35, 35), (21, 56):
        assert_same_logits(swinkit.load(tmp_path), peer, images(*size))


def test_the_authors_dinov2_with_registers(tmp_path):
    """timm's own conversion of the authors' files says what they mean."""
    peer = timm_dinov2(registers=True)
    state = peer.state_dict() | {"pos_embed": torch.randn(1, 26, 24), "mask_token": torch.zeros(1, 24)}
    state["register_tokens"] = state.pop("reg_token")
    model = swinkit.load(saved(state, tmp_path / "dinov2.pth"), heads=3)
    peer.load_state_dict(timm.models.vision_transformer.checkpoint_filter_fn(dict(state), peer))
    assert_same_logits(model, peer, images(21, 56))


@pytest.mark.parametrize("registers", [0, 2])
def test_dinov2_is_written_for_timm_and_transformers(tmp_path, registers):
    model = tiny_dinov2(registers=registers)
    for_timm = swinkit.convert(model, tmp_path / "timm", to="timm")
    for_transformers = swinkit.convert(model, tmp_path / "transformers", to="transformers")
    assert_same_logits(model, timm.create_model(f"local-dir:{for_timm}", pretrained=True).eval(), images(35))
    assert_same_logits(
        model, transformers.AutoModelForImageClassification.from_pretrained(for_transformers), images(35)
    )
    for folder in for_timm, for_transformers:
        again = swinkit.load(folder)
        torch.testing.assert_close(again.embed(images(35)), model.embed(images(35)), atol=1e-5, rtol=0)
    with pytest.raises(SwinkitError, match="pooling='token_and_mean'"):
        swinkit.convert(tiny_dinov2(pooling="token_and_mean"), tmp_path / "other", to="timm")


def test_transformers_resnet_both_ways(tmp_path, caplog):
    peer = transformers_resnet()
    peer.save_pretrained(tmp_path / "theirs")
    model = swinkit.load(tmp_path / "theirs")
    assert_same_logits(model, peer, images(45, 70))
    assert "whole head" not in caplog.text
    written = swinkit.convert(model, tmp_path / "ours", to="transformers")
    assert_same_logits(model, transformers.AutoModelForImageClassification.from_pretrained(written), images(45, 70))


def test_transformers_resnet_without_a_head(tmp_path):
    peer, x = transformers_resnet("ResNetModel"), images(33, 64)
    peer.save_pretrained(tmp_path)
    for ours, theirs in zip(
        swinkit.load(tmp_path).features(x), peer(x, output_hidden_states=True).hidden_states[1:], strict=True
    ):
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_timm_and_torchvision_resnet_both_ways(tmp_path):
    peer, x = timm_resnet(), images(33, 64)
    save_for_hf(peer, tmp_path / "theirs")
    old_style = {f"module.{key}": tensor for key, tensor in peer.state_dict().items() if "num_batches" not in key}
    for source in tmp_path / "theirs", saved(old_style, tmp_path / "bare.pth"):
        assert_same_logits(model := swinkit.load(source), peer, x)
    written = swinkit.convert(model, tmp_path / "ours", to="timm")
    assert_same_logits(model, timm.create_model(f"local-dir:{written}", pretrained=True).eval(), x)
    theirs = torchvision.models.ResNet(Bottleneck, [1, 2, 1, 1], 5).eval()
    theirs.load_state_dict(torch.load(swinkit.convert(model, tmp_path / "ours.pth", to="torchvision")))
    assert_same_logits(model, theirs, x)


def test_models_that_compute_otherwise_are_refused(tmp_path):
    transformers_resnet(downsample_in_bottleneck=True).save_pretrained(tmp_path / "downsample_in_bottleneck")
    transformers_dinov2("Dinov2Model", use_swiglu_ffn=True).save_pretrained(tmp_path / "use_swiglu_ffn")
    for name, record in ("resnetblur50", {}), ("output_stride", {"architecture": "resnet50"}):
        (tmp_path / name).mkdir()
        record = {"architecture": name, "model_args": {"output_stride": 8}} | record
        (tmp_path / name / "config.json").write_text(json.dumps(record))
    for folder in list(tmp_path.iterdir()):
        with pytest.raises(SwinkitError, match=f": .*{folder.name}"):
            swinkit.load(folder)
    with torch.device("meta"):
        keys = torchvision.models.ResNet(BasicBlock, [1, 1, 1, 1]).state_dict()
    with pytest.raises(SwinkitError, match="basic blocks"):
        swinkit.load(saved({key: torch.zeros(1, 1, 1, 1) for key in keys}, tmp_path / "resnet18.pth"))
    with pytest.raises(SwinkitError, match="width=4"):
        swinkit.convert(tiny_resnet(), tmp_path / "narrow.pth", to="torchvision")


def test_a_resnets_stated_cost_is_the_counted_one():
    config, size = ResNetConfig(width=4, depths=(2, 1, 3), in_channels=2), (45, 70)
    with FlopCounterMode(display=False) as counter:
        meta_model(config).eval()(torch.empty(1, 2, *size, device="meta"))
    assert model_costs(config, size)[0].multiply_adds == counter.get_total_flops() // 2


def test_a_dinov2_preset_takes_224_px_and_keeps_its_positions():
    model = swinkit.create("dinov2_s_reg", depth=1, width=12)
    assert (model.preprocessing, model.config.patch_grid) == (PRESETS["dinov2_s"].preprocessing, (37, 37))


@pytest.mark.slow
@torch.no_grad()
def test_the_real_dinov2_gives_transformers_features_and_int8_keeps_them(real_data, require_hub_model):
    require_hub_model(source := "facebook/dinov2-small")
    model, peer = swinkit.load("dinov2_s"), transformers.AutoModel.from_pretrained(source).eval()
    assert swinkit.load(source).config == model.config
    photos = sorted(real_data("imagenet-500").glob("*/*"))
    photos = [photos[index] for index in (0, 250, 331)]  # the last has the strongest outliers
    x = swinkit.transform(model)(Image.open(photos[0]))[None, :, :112]
    torch.testing.assert_close(model(x), peer(x).pooler_output, atol=1e-4, rtol=0)
    # Some patches' features are so sensitive that fp32's own rounding reaches 1e-4, in either library.
    exact = peer.double()(x.double()).last_hidden_state[:, 1:]
    torch.testing.assert_close(model.features(x)[0].flatten(2).mT.double(), exact, atol=3e-4, rtol=0)
    in_float64 = copy.deepcopy(model).double().features(x.double())[0]
    torch.testing.assert_close(in_float64.flatten(2).mT, exact, atol=1e-5, rtol=0)
    for exact, rounded in zip(
        *(swinkit.embed(model, photos, precision=each) for each in ("fp32", "int8")), strict=True
    ):
        assert torch.cosine_similarity(torch.tensor(exact.vector), torch.tensor(rounded.vector), 0) > 0.99


@pytest.mark.slow
def test_the_real_resnets_give_timms_logits(require_hub_model):
    """Microsoft's weights are a copy of timm's."""
    sources = "timm/resnet50.a1_in1k", "microsoft/resnet-50"
    for source in sources:
        require_hub_model(source)
    peer = timm.create_model(f"hf-hub:{sources[0]}", pretrained=True).eval()
    for source in "resnet50", *sources:
        assert_same_logits(swinkit.load(source), peer, images(64, 90))
