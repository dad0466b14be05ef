"""Other libraries' checkpoints give those libraries' outputs."""

import json
import re

import peer_models as peers
import pytest
import timm
import torch
import transformers
from helpers import tiny_swin
from peer_models import assert_same_logits, images, saved
from safetensors.torch import load_file, save_file
from timm.models._hub import save_for_hf

import swinkit
from swinkit import SwinkitError


def fixed_image(height, width):
    return (
        torch.sin(torch.arange(3 * height * width, dtype=torch.float64) ** 2 % 1009).float().view(1, 3, height, width)
    )


@pytest.mark.parametrize(
    "name", ["v1_window7_224", "v1_window7_224_ape", "v1_window7_224_training", "v2_window8_256", "v2_window6to12_192"]
)
def test_official_checkpoints_give_the_recorded_logits(real_data, name):
    folder = real_data("official-checkpoints")
    expected = json.loads((folder / "logits.json").read_text())[name.removesuffix("_training")]
    side = int(re.search(r"\d{3}", name)[0])
    model = swinkit.load(folder / f"{name}.pth")
    assert model.preprocessing.size == (side, side)
    with torch.no_grad():
        torch.testing.assert_close(model(fixed_image(side, side))[0], torch.tensor(expected), atol=1e-4, rtol=0)


def test_an_mmdet_backbone_gives_the_recorded_maps(real_data, tmp_path, caplog):
    folder = real_data("official-checkpoints")
    whole = torch.load(folder / "mmdet_backbone.pth")
    whole["state_dict"] |= {"neck.convs.0.weight": torch.ones(2), "roi_head.fc.weight": torch.ones(2)}
    with torch.no_grad():
        maps = swinkit.load(saved(whole, tmp_path / "detector.pth")).features(fixed_image(150, 203))
    expected = load_file(folder / "mmdet_backbone_maps.safetensors")
    torch.testing.assert_close(maps, [expected[key] for key in sorted(expected)], atol=1e-4, rtol=0)
    assert "took backbone, and left neck, roi_head" in caplog.text


@pytest.mark.parametrize("version", [1, 2])
def test_torchvision_swin_at_any_multiple_of_4(tmp_path, version):
    peer = peers.torchvision_swin(version)
    model = swinkit.load(saved(peer.state_dict(), tmp_path / "a.pth"))
    for size in [(64, 64), (4, 4), (12, 100), (76, 44), (132, 20)]:
        assert_same_logits(model, peer, images(*size))


def test_torchvision_vit_in_both_spellings(tmp_path, caplog):
    peer = peers.torchvision_vit()
    old = {k.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2"): v for k, v in peer.state_dict().items()}
    for state in (peer.state_dict(), old):
        assert_same_logits(swinkit.load(saved(state, tmp_path / "a.pth")), peer, images(32))
    assert "assumed 2 attention heads" in caplog.text


def test_timm_swin_now_and_before_0_9(tmp_path):
    peer = peers.timm_swin()
    old = {
        re.sub(r"(\d)(?=\.downsample)", lambda n: str(int(n[0]) - 1), key).replace("head.fc", "head"): tensor
        for key, tensor in peer.state_dict().items()
    }
    assert timm.models.swin_transformer.checkpoint_filter_fn(old, peer).keys() == peer.state_dict().keys()
    for state in (peer.state_dict(), old):
        assert_same_logits(swinkit.load(saved(state, tmp_path / "a.pth")), peer, images(64))


def test_overrides_supply_the_windows_of_a_bare_timm_v2_file(tmp_path, caplog):
    peer = peers.timm_swin(2, window_size=8, pretrained_window_sizes=(4, 4, 2))
    path = saved(peer.state_dict(), tmp_path / "a.pth")
    assert swinkit.load(path).config.window == (8, 8, 8)
    assert "assumed that it was made with windows (8, 8, 8)" in caplog.text
    assert_same_logits(swinkit.load(path, window=8, size=64, pretrained_window=4), peer, images(64))
    assert_same_logits(swinkit.load(path, window=(8, 8, 4), pretrained_window=(4, 4, 2)), peer, images(64))
    assert swinkit.load(path, window=5).config.pretrained_window is None  # told, so not adapted from the default


@pytest.mark.parametrize("distilled", [False, True])
def test_overrides_supply_the_heads_of_a_bare_timm_vit(tmp_path, distilled):
    peer = peers.timm_vit(distilled, img_size=(16, 48))
    path = saved({"model": peer.state_dict()}, tmp_path / "a.pth")
    with pytest.raises(SwinkitError, match="Give `heads`"):
        swinkit.load(path)
    with pytest.raises(SwinkitError, match="12 positions, which is no square grid"):
        swinkit.load(path, heads=3)
    assert_same_logits(swinkit.load(path, heads=3, size=(16, 48)), peer, images(16, 48))


@pytest.mark.parametrize(
    ("make", "side"),
    [
        (lambda: peers.timm_swin(window_size=8), 64),
        (lambda: peers.timm_swin(always_partition=True), 64),
        (lambda: peers.timm_swin(2, window_size=8, pretrained_window_sizes=(4, 4, 2)), 64),
        (lambda: peers.timm_vit(num_heads=4, qkv_bias=False), 32),
        (lambda: peers.timm_vit(True), 32),
    ],
)
def test_a_timm_folder_gives_its_logits_labels_and_preprocessing(tmp_path, make, side):
    peer, names = make(), list("abcde")
    save_for_hf(peer, tmp_path, model_config={"label_names": names}, safe_serialization=True)
    model = swinkit.load(tmp_path)
    assert_same_logits(model, peer, images(side))
    peer = timm.create_model(f"local-dir:{tmp_path}")
    steps = timm.data.create_transform(**timm.data.resolve_model_data_config(peer)).transforms
    assert (model.preprocessing.resize, model.preprocessing.size) == (steps[0].size, (side, side))
    assert model.preprocessing.mean == pytest.approx(steps[-1].mean.tolist())
    assert model.labels == tuple(names)


@pytest.mark.parametrize(
    ("make", "side"),
    [
        (peers.transformers_swin, 64),
        (lambda: peers.transformers_swin(use_absolute_embeddings=True, qkv_bias=False, num_channels=1), 64),
        (lambda: peers.transformers_swin("Swinv2ForImageClassification", window_size=8), 64),
        (lambda: peers.transformers_swin("Swinv2ForImageClassification", pretrained_window_sizes=(3, 0, 2, 0)), 64),
        (peers.transformers_vit, 32),
        (lambda: peers.transformers_vit("DeiTForImageClassificationWithTeacher"), 32),
        (lambda: peers.transformers_vit("DeiTForImageClassification"), 32),
    ],
)
def test_a_transformers_folder_in_both_spellings(tmp_path, make, side):
    peer = make()
    x = images(side, channels=peer.config.num_channels)
    peer.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_same_logits(swinkit.load(tmp_path), peer, x)
    assert_same_logits(swinkit.load(saved(peer.state_dict(), tmp_path / "pytorch_model.bin")), peer, x)


@pytest.mark.parametrize("size", [(81, 81), (67, 131), (101, 70)])
def test_transformers_swin_at_odd_sizes(tmp_path, size):
    peer = peers.transformers_swin()
    assert_same_logits(swinkit.load(saved(peer.state_dict(), tmp_path / "a.pth")), peer, images(*size))


def test_transformers_vit_on_another_grid(tmp_path):
    peer = peers.transformers_vit()
    path = saved(peer.state_dict(), tmp_path / "a.pth")
    for model in (swinkit.load(path, heads=3), swinkit.load(path, heads=3, size=(24, 56))):
        assert_same_logits(model, peer, images(24, 56), interpolate_pos_encoding=True)


@pytest.mark.parametrize("stages", [[1, 2, 3], [1, 2]])
@torch.no_grad()
def test_a_transformers_backbone_keeps_its_shift(tmp_path, stages):
    peer = peers.transformers_swin("SwinBackbone", out_indices=stages)
    peer.save_pretrained(tmp_path)
    model = swinkit.load(tmp_path)
    for x in (images(64), images(13, 51)):
        torch.testing.assert_close(model.features(x)[: len(stages)], list(peer(x).feature_maps), atol=1e-4, rtol=0)


@torch.no_grad()
def test_the_authors_detection_backbone(tmp_path):
    model = tiny_swin(num_classes=0, output_norms=(0, 1), keep_shift=True, position="both", image_size=(32, 48))
    names = {
        "stages.1.downsample": "layers.0.downsample",
        "stages": "layers",
        "output_norms.": "norm",
        "norm.": "norm1.",
    }
    state = {
        "backbone." + re.sub(f"^({'|'.join(names)})", lambda m: names[m[0]], k): v
        for k, v in model.state_dict().items()
    }
    state["backbone.absolute_pos_embed"] = state.pop("backbone.pos_embed").mT.unflatten(2, (8, 12))
    loaded = swinkit.load(saved({"state_dict": state}, tmp_path / "a.pth"))
    assert loaded.config == model.config
    torch.testing.assert_close(loaded.features(images(32, 48)), model.features(images(32, 48)))


@torch.no_grad()
def test_headless_checkpoints(tmp_path, caplog):
    peer = peers.timm_swin(num_classes=0)
    assert_same_logits(swinkit.load(saved(peer.state_dict(), tmp_path / "a.pth")), peer, images(64))

    peer = peers.timm_swin(features_only=True, out_indices=(0, 1, 2))
    maps = swinkit.load(saved(peer.state_dict(), tmp_path / "a.pth")).features(images(64))
    torch.testing.assert_close(maps, [m.permute(0, 3, 1, 2) for m in peer(images(64))], atol=1e-4, rtol=0)
    assert "a plain norm before pooling" in caplog.text

    peer = peers.transformers_vit("ViTModel")
    peer.save_pretrained(tmp_path)
    expected = peer(images(32)).last_hidden_state[:, 0]
    torch.testing.assert_close(swinkit.load(tmp_path)(images(32)), expected, atol=1e-4, rtol=0)
    assert "left pooler" in caplog.text


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.", "model.", "net.backbone.0."])
@pytest.mark.parametrize("make", [peers.timm_swin, peers.transformers_swin, peers.torchvision_swin, tiny_swin])
def test_key_prefixes_are_removed(tmp_path, make, prefix):
    peer = make()
    state = {prefix + key: tensor for key, tensor in peer.state_dict().items()}
    assert_same_logits(swinkit.load(saved({"state_dict": state}, tmp_path / "a.ckpt")), peer, images(64))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_load_as_float32(tmp_path, dtype):
    peer = peers.timm_swin().to(dtype)
    save_file(peer.state_dict(), tmp_path / "a.bin")
    assert_same_logits(swinkit.load(tmp_path / "a.bin"), peer.float(), images(64))


MODELS_TO_DAMAGE = {
    "timm": lambda: peers.timm_swin(depths=(3, 3), num_heads=(2, 4)),
    "transformers": lambda: peers.transformers_swin(depths=(2, 2), num_heads=(1, 2)),
    "transformers-v2": lambda: peers.transformers_swin("Swinv2ForImageClassification", depths=(2, 2), num_heads=(1, 2)),
    "deit": lambda: peers.timm_vit(True, embed_dim=64, num_heads=1),
}


@pytest.mark.slow
@pytest.mark.parametrize("host", MODELS_TO_DAMAGE)
def test_every_missing_or_misshapen_tensor_is_named(tmp_path, host):
    state = {key: tensor.detach() for key, tensor in MODELS_TO_DAMAGE[host]().named_parameters()}
    kinds = {re.sub(r"\d+(?=.*\..*\..*\.)", "", key): key for key in state}  # one block stands for all
    for key in kinds.values():
        longer = torch.cat([state[key], state[key][..., :1]], -1)
        for faulty in ({k: v for k, v in state.items() if k != key}, state | {key: longer}):
            save_file(faulty, tmp_path / "a.safetensors")
            with pytest.raises(SwinkitError, match=r"a\.safetensors") as caught:
                swinkit.load(tmp_path / "a.safetensors")
            assert key in str(caught.value)


@pytest.mark.parametrize(
    ("key", "tensor", "fault"),
    [
        ("layers.0.blocks.0.ls1.gamma", torch.ones(8), "unexpected"),
        ("layers.0.downsample.norm.weight", torch.ones(8), "unexpected"),
        ("extra", torch.ones(8), "unexpected"),
        ("norm.bias", torch.full((32,), torch.nan), "NaN or infinite values in"),
        ("norm.bias", torch.ones(32, dtype=torch.int8), "quantised or integer"),
    ],
)
def test_other_faults_are_named(tmp_path, key, tensor, fault):
    with pytest.raises(SwinkitError, match=f"{fault} {key}"):
        swinkit.load(saved(peers.timm_swin().state_dict() | {key: tensor}, tmp_path / "a.pth"))


def test_a_config_exposes_a_whole_missing_block_or_head(tmp_path):
    peers.transformers_vit().save_pretrained(tmp_path)
    state = {key: tensor.clone() for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    for part in ("vit.encoder.layer.1.", "classifier."):
        save_file({k: v for k, v in state.items() if not k.startswith(part)}, tmp_path / "model.safetensors")
        with pytest.raises(SwinkitError, match=f"missing {part}"):
            swinkit.load(tmp_path)


def test_a_config_with_an_unsupported_setting_is_refused(tmp_path):
    peers.transformers_vit(hidden_act="relu").save_pretrained(tmp_path / "relu")
    save_for_hf(peers.timm_vit(global_pool="avg", fc_norm=False), tmp_path / "avg")
    transformers.ConvNextConfig().save_pretrained(tmp_path / "convnext")
    for name in ("relu", "avg", "convnext"):
        with pytest.raises(SwinkitError, match=f"'{name}'"):
            swinkit.load(tmp_path / name)


@pytest.mark.slow
@pytest.mark.parametrize("value", [None, "x", -1, 10**30, [], [1] * 99, {}])
def test_no_value_in_a_peers_config_gives_a_traceback(tmp_path, value):
    peers.transformers_swin("Swinv2Model", depths=(1,), num_heads=(1,)).save_pretrained(tmp_path / "a")
    save_for_hf(peers.timm_vit(depth=1), tmp_path / "b", safe_serialization=True)
    refused = 0
    for path in tmp_path.glob("*/config.json"):
        record = json.loads(path.read_text())
        for place in (record, record.get("model_args", {}), record.get("pretrained_cfg", {})):
            for key, good in place.items():
                place[key] = value
                path.write_text(json.dumps(record))
                place[key] = good
                try:
                    swinkit.load(path.parent)
                except SwinkitError:
                    refused += 1
    assert refused > 5


def test_another_architecture_is_refused(tmp_path):
    with pytest.raises(SwinkitError, match=r"not those of a Swin, ViT.*conv1.weight"):
        swinkit.load(saved({"conv1.weight": torch.ones(4, 3, 7, 7)}, tmp_path / "resnet.pth"))


def test_imagenet_labels_are_assumed_with_a_warning_unless_the_file_has_labels(tmp_path, caplog):
    model = swinkit.load(saved(peers.timm_swin(num_classes=1000).state_dict(), tmp_path / "a.pth"))
    assert (model.labels[1], model.label_ids[1]) == ("goldfish", "n01443537")
    assert "its 1000 classes are ImageNet's" in caplog.text

    names = {index: f"bird {index}" for index in range(1000)}
    peers.transformers_swin(num_labels=1000, id2label=names).save_pretrained(tmp_path / "birds")
    model = swinkit.load(tmp_path / "birds")
    assert (model.labels, model.label_ids) == (tuple(names.values()), None)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"size": 48}, ((48, 48), None, "bilinear", 0.5, 0.5)),
        (
            {"size": {"height": 32, "width": 48}, "do_normalize": False, "resample": 3},
            ((32, 48), None, "bicubic", 0, 1),
        ),
        (
            {"size": {"shortest_edge": 40}, "do_center_crop": True, "crop_size": 32},
            ((32, 32), 40, "bilinear", 0.5, 0.5),
        ),
        ({"feature_extractor_type": "DeiTFeatureExtractor"}, ((224, 224), 256, "bicubic", 0.5, 0.5)),
        (
            {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 224}, "resample": 3},
            ((224, 224), 256, "bicubic", 0.5, 0.5),
        ),
        ({"do_rescale": False, "image_mean": 51, "image_std": [102] * 3}, ((224, 224), None, "bilinear", 0.2, 0.4)),
    ],
)
def test_a_transformers_image_processor(tmp_path, record, expected):
    peers.transformers_vit().save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(record))
    steps = swinkit.load(tmp_path).preprocessing
    assert (steps.size, steps.resize, steps.interpolation, steps.mean[2], steps.std[2]) == expected


@pytest.mark.parametrize(
    ("make", "place", "width", "side"),
    [
        (peers.timm_swin, "head.fc", 32, 64),
        (peers.torchvision_swin, "head", 32, 64),
        (peers.torchvision_vit, "heads", 128, 32),
        (peers.transformers_swin, "classifier", 32, 64),
    ],
)
def test_a_head_replaced_by_hand(tmp_path, caplog, make, place, width, side):
    nn, peer = torch.nn, make()

    def reloaded(head):
        peer.set_submodule(place, head.eval())
        return swinkit.load(saved(peer.state_dict(), tmp_path / "a.pth"))

    assert_same_logits(reloaded(nn.Linear(width, 3)), peer, images(side))
    assert "whole head" not in caplog.text
    assert_same_logits(reloaded(nn.Sequential(nn.Dropout(), nn.Linear(width, 3))), peer, images(side))
    assert f"{place}.1 is the whole head" in caplog.text
    for first in nn.Linear(width, width), nn.LayerNorm(width):
        with pytest.raises(SwinkitError, match=rf"unexpected {place}\.2\.weight"):
            reloaded(nn.Sequential(first, nn.ReLU(), nn.Linear(width, 3)))


def test_a_single_output_is_scored_by_a_sigmoid(tmp_path, caplog):
    model = swinkit.load(saved(peers.timm_swin(num_classes=1).state_dict(), tmp_path / "a.pth"))
    assert model.multi_label and "sigmoid" in caplog.text


def test_renamed_weights_take_the_config_beside_them(tmp_path):
    peers.transformers_swin(id2label={0: "ant", 1: "bee"}, num_labels=2).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "tuned.safetensors")
    assert swinkit.load(tmp_path / "tuned.safetensors").labels == ("ant", "bee")


def test_label_ids_with_gaps(tmp_path, caplog):
    def labels(ids):
        peers.transformers_swin(num_labels=len(ids)).save_pretrained(tmp_path)
        record = json.loads((tmp_path / "config.json").read_text()) | {"id2label": {i: f"c{i}" for i in ids}}
        (tmp_path / "config.json").write_text(json.dumps(record))
        return swinkit.load(tmp_path).labels

    names = labels([index for index in range(21843) if index not in (9205, 15027)])
    assert [names[row] for row in (9204, 9205, 9206, 15027, 21840)] == ["c9204", "c21841", "c9206", "c21842", "c21840"]
    assert "id2label" not in caplog.text
    assert labels([3, 1, 2]) == ("c1", "c2", "c3") and "not 0 to 2" in caplog.text
