"""UperNet to and from transformers, and from mmseg."""

import json
import re
from dataclasses import replace

import numpy as np
import peer_models as peers
import pytest
import torch
import transformers
from helpers import randomise
from peer_models import assert_same_logits, images, saved, with_statistics
from PIL import Image
from safetensors.torch import load_file, save_file

import swinkit
from swinkit import SwinkitError
from swinkit.models.network import meta_model
from swinkit.models.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from swinkit.weights import PRESETS

SIZES = [(64, 64), (75, 53)]
FOUR_STAGES = {"depths": (2, 1, 2, 2), "num_heads": (1, 2, 2, 4)}


def as_on_the_hub(state):
    """The keys of transformers 4, which wrote the published files."""
    for new, old in {
        "backbone.swin.": "backbone.",
        "attention.q_proj": "attention.self.query",
        "attention.k_proj": "attention.self.key",
        "attention.v_proj": "attention.self.value",
        "attention.o_proj": "attention.output.dense",
        "attention.relative_position_bias.": "attention.self.",
        "mlp.fc1": "intermediate.dense",
        "mlp.fc2": "output.dense",
    }.items():
        state = {key.replace(new, old): tensor for key, tensor in state.items()}
    index = {key.replace("bias_table", "index"): torch.zeros(16, 16).long() for key in state if "bias_table" in key}
    return {key: tensor for key, tensor in state.items() if "backbone.layernorm" not in key} | index


def edit_config(folder, change):
    record = json.loads((folder / "config.json").read_text())
    change(record)
    (folder / "config.json").write_text(json.dumps(record))


@pytest.mark.parametrize("keys", [None, dict, as_on_the_hub])
def test_logits_match_transformers(tmp_path, caplog, keys):
    peer = peers.transformers_upernet(FOUR_STAGES, id2label=dict(enumerate(["wall", "bed ", "a", "b", "c"])))
    peer.save_pretrained(tmp_path)
    transformers.SegformerImageProcessor().save_pretrained(tmp_path)
    if keys:
        save_file(keys(peer.state_dict()), tmp_path / "model.safetensors")
    model = swinkit.load(tmp_path)
    for size in SIZES:
        assert_same_logits(model, peer, images(*size))
    auxiliary = peer.auxiliary_head(peer.backbone(images(64)).feature_maps)
    torch.testing.assert_close(model.training_logits(images(64))[1], auxiliary, atol=1e-4, rtol=0)
    assert (model.task, model.labels) == ("segment", ("wall", "bed", "a", "b", "c"))
    assert model.preprocessing == PRESETS["upernet_swin_t"].preprocessing
    assert not [record for record in caplog.records if record.name == "swinkit"]


@pytest.mark.parametrize(
    ("backbone", "arguments", "auxiliary"),
    [
        ({}, {"use_auxiliary_head": False, "pool_scales": (2, 5)}, 0),
        ({}, {"auxiliary_num_convs": 2}, 0),
        ({}, {"auxiliary_num_convs": 0, "auxiliary_channels": 32}, 0),
        ({}, {"auxiliary_concat_input": True}, 0),
        ({"num_channels": 5, "qkv_bias": False, "mlp_ratio": 2.5}, {"num_labels": 2}, 6),
        ({"use_absolute_embeddings": True, "image_size": 64}, {}, 6),
        ({"architectures": ["SwinForImageClassification"], "num_labels": 1000}, {}, 6),  # as from_pretrained leaves it
    ],
)
def test_other_settings(tmp_path, backbone, arguments, auxiliary):
    peer = peers.transformers_upernet(backbone, **arguments)
    peer.save_pretrained(tmp_path)
    model = swinkit.load(tmp_path)
    assert_same_logits(model, peer, images(64, channels=backbone.get("num_channels", 3)))
    assert (model.config.auxiliary_width, model.labels) == (auxiliary, None)


@pytest.mark.parametrize(("reduced", "ids"), [(True, tuple("12345")), (False, None)])
def test_reduced_labels_are_the_mask_values_from_1(tmp_path, reduced, ids):
    peers.transformers_upernet().save_pretrained(tmp_path)
    transformers.SegformerImageProcessor(do_reduce_labels=reduced).save_pretrained(tmp_path)
    assert swinkit.load(tmp_path).label_ids == ids


def test_a_backbone_that_is_only_named(tmp_path):
    peer = peers.transformers_upernet()
    peer.save_pretrained(tmp_path)
    edit_config(tmp_path, lambda record: record.update(backbone_config=None, backbone="microsoft/swin-tiny"))
    assert_same_logits(swinkit.load(tmp_path), peer, images(64))


@pytest.mark.parametrize(
    ("record", "size", "resize", "mean"),
    [
        ({"feature_extractor_type": "SegformerFeatureExtractor", "size": 640}, (640, 640), 640, IMAGENET_MEAN),
        ({"size": {"height": 96, "width": 64}, "image_mean": 0.25, "image_std": None}, (96, 64), 64, (0.25,) * 3),
        ({"do_resize": False}, (512, 512), None, IMAGENET_MEAN),
    ],
)
def test_the_processors_size_is_the_crop_and_the_short_side(tmp_path, record, size, resize, mean):
    peers.transformers_upernet().save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(record))
    steps = swinkit.load(tmp_path).preprocessing
    assert (steps.size, steps.resize, steps.mean, steps.std) == (size, resize, mean, IMAGENET_STD)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: r["backbone_config"].update(model_type="convnext"), "backbone is a 'convnext' model.*on swin"),
        (lambda r: r["backbone_config"].update(model_type="swinv2"), "backbone is a 'swinv2'"),
        (lambda r: r["backbone_config"].update(hidden_act="relu"), "hidden_act 'relu'"),
        (lambda r: r.update(backbone_config="swin"), "not as transformers"),
        (lambda r: r.update(hidden_size=13), r"misshapen decode_head\.psp_modules"),
        (lambda r: r.update(hidden_size=10**12), "width is at most"),
        (lambda r: r.update(pool_scales=[1, 2]), r"unexpected decode_head\.psp_modules\.2"),
        (lambda r: r.update(pool_scales=[1, 2, 3, 10**6]), "pool_sizes is at most"),
        (lambda r: r.update(id2label={"0": "a"}), r"misshapen decode_head\.classifier\.weight"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(tmp_path, change, message):
    peers.transformers_upernet().save_pretrained(tmp_path)
    edit_config(tmp_path, change)
    with pytest.raises(SwinkitError, match=f"Cannot load {tmp_path}.*{message}"):
        swinkit.load(tmp_path)


def test_a_head_on_some_stages_or_with_a_missing_tensor_is_refused(tmp_path):
    peers.transformers_upernet({"out_features": ["stage2", "stage3"]}, use_auxiliary_head=False).save_pretrained(
        tmp_path
    )
    with pytest.raises(SwinkitError, match="every stage"):
        swinkit.load(tmp_path)
    peers.transformers_upernet().save_pretrained(tmp_path)
    state = {key: tensor.clone() for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    del state["decode_head.bottleneck.batch_norm.running_var"]
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(SwinkitError, match=r"missing decode_head\.bottleneck\.batch_norm\.running_var\.$"):
        swinkit.load(tmp_path)


def test_an_mmseg_file_opens_whole_or_as_its_backbone(real_data, tmp_path, caplog):
    """mmdet's real backbone, under transformers' heads with the names that mmseg has for them."""
    folder = real_data("official-checkpoints")
    whole, backbone = torch.load(folder / "mmdet_backbone.pth"), swinkit.load(folder / "mmdet_backbone.pth")
    peer = peers.transformers_upernet({"embed_dim": backbone.config.width, **FOUR_STAGES})
    for key, tensor in peer.state_dict().items():
        if not key.startswith("backbone."):
            whole["state_dict"][key.replace("batch_norm", "bn").replace("classifier", "conv_seg")] = tensor
    path = saved(whole, tmp_path / "mmseg.pth")
    assert swinkit.load(path, keep_head=False).config == backbone.config
    assert "left decode_head, auxiliary_head.\n" in caplog.text

    model, x = swinkit.load(path), images(75, 53)
    torch.testing.assert_close(model(x, coarse=True), peer.decode_head(backbone.features(x)), atol=1e-4, rtol=0)
    assert "holds no config. Assumed the published" in caplog.text
    with pytest.raises(SwinkitError, match="no decode_head"):
        swinkit.load(folder / "mmdet_backbone.pth", keep_head=True)


def test_keep_head_opens_a_wrapped_half_precision_state_dict(tmp_path):
    peer = peers.transformers_upernet().half().float()
    state = {f"module.{key}": tensor.half() for key, tensor in peer.state_dict().items() if "tracked" not in key}
    assert_same_logits(swinkit.load(saved(state, tmp_path / "a.pth"), keep_head=True), peer, images(64))


@pytest.mark.parametrize(("name", "millions"), [("t", 60), ("s", 81), ("b", 121), ("l", 234)])
def test_a_preset_has_the_papers_size(name, millions):
    """The paper's Swin-B has windows of 7, and the published one's 12 add 0.3 M."""
    model = meta_model(PRESETS[f"upernet_swin_{name}"].config)
    assert sum(parameter.numel() for parameter in model.parameters()) / 1e6 == pytest.approx(millions, abs=0.6)


@pytest.mark.slow
def test_the_published_ade20k_model():
    try:
        model = swinkit.load("upernet_swin_t")
    except SwinkitError as error:
        if "Could not download" not in str(error):
            raise
        pytest.skip(str(error))
    peer = transformers.UperNetForSemanticSegmentation.from_pretrained("openmmlab/upernet-swin-tiny").eval()
    assert_same_logits(model, peer, images(75, 53))
    assert (model.config, model.labels[:3]) == (PRESETS["upernet_swin_t"].config, ("wall", "building", "sky"))


def segmenter(**fields):
    defaults = {"width": 8, "depths": (2, 2, 2), "heads": (1, 2, 4), "window": 4, "size": 64, "num_classes": 5}
    model = swinkit.create("upernet_swin_t", **defaults | {"head_width": 12, "auxiliary_width": 6} | fields)
    return with_statistics(randomise(model)).eval()


@pytest.mark.parametrize(
    ("fields", "sizes"),
    [
        ({}, SIZES),
        ({"auxiliary_width": 0, "pool_sizes": (3,), "in_channels": 1, "size": (48, 80)}, SIZES),
        ({"depths": (2, 2), "heads": (1, 2)}, SIZES),
        ({"position": "both", "size": (64, 48)}, [(64, 48)]),
        ({"keep_shift": False, "size": 68}, [(68, 68), (75, 101)]),
    ],
)
def test_transformers_opens_what_convert_writes(tmp_path, fields, sizes):
    model = segmenter(**fields)
    model.labels = tuple("abcde")
    swinkit.convert(model, tmp_path, to="transformers")
    peer, report = transformers.AutoModelForSemanticSegmentation.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    again = swinkit.load(tmp_path)
    for size in sizes:
        x = images(*size, channels=model.config.in_channels)
        assert_same_logits(model, peer.eval(), x)
        assert_same_logits(again, peer, x)
    assert (again.labels, again.preprocessing) == (model.labels, model.preprocessing)


@pytest.mark.parametrize(("resize", "shape"), [(32, (32, 32)), (None, (50, 70))])
def test_the_written_processor_scales_and_normalises_as_we_do(tmp_path, resize, shape):
    model = segmenter(mean=(0.1, 0.2, 0.3), std=0.5)
    model.preprocessing = replace(model.preprocessing, resize=resize)
    processor = transformers.AutoImageProcessor.from_pretrained(swinkit.convert(model, tmp_path, to="transformers"))
    x = processor(Image.fromarray(np.full((50, 70, 3), 255, np.uint8)), return_tensors="pt").pixel_values[0]
    torch.testing.assert_close(x, torch.tensor([1.8, 1.6, 1.4]).view(3, 1, 1).expand(3, *shape))


@pytest.mark.parametrize(
    ("to", "fields", "message"),
    [
        ("timm", {}, "goes to swinkit or openmmlab or transformers"),
        ("transformers", {"norm": "group"}, "norm='group'"),
        ("transformers", {"version": 2}, "Swin V1"),
        ("transformers", {"window": (4, 4, 2)}, "tables of one size"),
        ("transformers", {"keep_shift": False}, "shifts even a map of (4, 4)"),
        ("transformers", {"output_norms": ()}, "output_norms=()"),
    ],
)
def test_a_model_that_the_library_would_compute_differently_is_refused(tmp_path, to, fields, message):
    with pytest.raises(SwinkitError, match=f"Cannot convert the model to {to}.*{re.escape(message)}"):
        swinkit.convert(segmenter(**fields), tmp_path / "out", to=to)
    assert not any(tmp_path.iterdir())
