"""A peer loads what `convert` writes, strictly and by the line that it prints, and gives our logits."""

import logging
from dataclasses import replace
from functools import partial
from uuid import uuid4

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from helpers import tiny_swin, tiny_vit
from hypothesis import HealthCheck, Phase, given, reject, settings
from hypothesis import strategies as st
from peer_models import assert_same_logits, images
from PIL import Image
from torchvision.models import swin_transformer

import swinkit
from swinkit import SwinkitError
from swinkit.cli import main
from swinkit.data.preprocess import ImageLoader

NAMES = {"timm": timm, "torchvision": torchvision, "transformers": transformers, "partial": partial, "nn": torch.nn}
NAMES |= vars(swin_transformer)
MODELS = {
    "swin": (tiny_swin, "timm torchvision transformers"),
    "swin-wide": (lambda: tiny_swin(image_size=(64, 96), mlp_ratio=2.5), "timm torchvision transformers"),
    "swin-padded": (lambda: tiny_swin(image_size=(44, 60)), "torchvision transformers"),
    "swin-small": (lambda: tiny_swin(image_size=(16, 16)), "torchvision"),
    "swin-shrunk": (lambda: tiny_swin(window=(8, 4)), "timm"),
    "swin-absolute": (lambda: tiny_swin(position="both"), "transformers"),
    "swin-grey": (lambda: tiny_swin(in_channels=1, qkv_bias=False), "timm transformers"),
    "swin-kept-shift": (lambda: tiny_swin(keep_shift=True), "timm"),
    "swin-no-shift": (lambda: tiny_swin(shift=False), ""),
    "swin-no-position": (lambda: tiny_swin(position="none"), ""),
    "swin-output-norms": (lambda: tiny_swin(output_norms=(0, 1)), ""),
    "v2": (lambda: tiny_swin(version=2), "timm torchvision transformers"),
    "v2-moved": (lambda: tiny_swin(version=2, window=(8, 4), pretrained_window=(4, 2)), "timm transformers"),
    "v2-moved-wide": (lambda: tiny_swin(version=2, window=(4, 2), image_size=(16, 32)), ""),
    "v2-moved-kept-shift": (lambda: tiny_swin(version=2, window=(8, 4), keep_shift=True), ""),
    "vit": (tiny_vit, "timm torchvision transformers"),
    "vit-eps": (lambda: tiny_vit(norm_eps=0.01, mlp_ratio=1.3), "timm torchvision transformers"),
    "vit-wide": (lambda: tiny_vit(image_size=(16, 40)), "timm transformers"),
    "vit-padded": (lambda: tiny_vit(image_size=(30, 30)), ""),
    "deit": (lambda: tiny_vit(distilled=True), "timm transformers"),
}


@pytest.fixture
def peer_of(tmp_path, caplog):
    def convert_and_build(model, to, name="out"):
        with caplog.at_level(logging.INFO, "swinkit"):
            out = swinkit.convert(model, tmp_path / name, to=to)
        line = [m for m in caplog.messages if m.startswith("Wrote")][-1].partition("Its model is ")[2]
        if to == "transformers":
            peer, report = eval(line[:-1] + ", output_loading_info=True)", NAMES)
            assert not any(report.values())
        else:
            peer = eval(line, NAMES)
        if out.is_file():
            peer.load_state_dict(torch.load(out), strict=True)
        return peer.eval()

    return convert_and_build


@pytest.mark.parametrize("to", ["timm", "torchvision", "transformers"])
@pytest.mark.parametrize("name", MODELS)
def test_a_peer_gives_our_logits_or_is_refused(tmp_path, peer_of, name, to):
    make, able = MODELS[name]
    model = make()
    if to not in able.split():
        with pytest.raises(SwinkitError, match=f"Cannot convert the model to {to}: its class"):
            swinkit.convert(model, tmp_path / "out", to=to)
        assert not any(tmp_path.iterdir())
        return
    x = images(*model.config.image_size, channels=model.config.in_channels)
    assert_same_logits(model, peer_of(model, to), x)
    if name != "vit-eps" or to == "transformers":  # the others' files have no place for it
        assert_same_logits(swinkit.load(tmp_path / "out", heads=model.config.heads), model, x)


@pytest.mark.slow
@settings(max_examples=30, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(
    to=st.sampled_from(["timm", "torchvision", "transformers"]),
    version=st.sampled_from([1, 2]),
    window=st.sampled_from([(2, 2), (3, 3), (4, 4), (4, 2), (6, 3), (2, 4)]),
    image_size=st.tuples(*[st.sampled_from([8, 16, 20, 24, 30, 32, 48])] * 2),
    keep_shift=st.sampled_from([False, False, False, True]),
    position=st.sampled_from(["relative", "relative", "both"]),
)
def test_any_swin_that_converts_gives_our_logits(peer_of, tmp_path, to, **fields):
    model = tiny_swin(**fields)
    try:
        peer = peer_of(model, to, name := uuid4().hex)
    except SwinkitError:
        reject()
    x = images(*model.config.image_size)
    assert_same_logits(model, peer, x)
    assert_same_logits(swinkit.load(tmp_path / name), peer, x)


@pytest.mark.parametrize("name", ["a.pth", "a.safetensors"])
def test_timm_takes_a_file_too(peer_of, name):
    model = tiny_swin(version=2)
    assert_same_logits(model, peer_of(model, "timm", name), images(32))


@pytest.mark.parametrize("make", [tiny_swin, tiny_vit])
@torch.no_grad()
def test_a_model_without_a_head(peer_of, make):
    model = make(num_classes=0)
    assert_same_logits(model, peer_of(model, "timm", "a"), images(32))
    output = peer_of(model, "transformers", "b")(images(32))
    embedding = output.pooler_output if make is tiny_swin else output.last_hidden_state[:, 0]
    torch.testing.assert_close(model(images(32)), embedding, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["v1_window7_224", "v1_window7_224_ape", "v2_window8_256", "v2_window6to12_192"])
def test_official_checkpoints_round_trip_with_their_buffers(real_data, tmp_path, name):
    path = real_data("official-checkpoints") / f"{name}.pth"
    swinkit.convert(path, tmp_path / "ours", to="swinkit")
    written = torch.load(swinkit.convert(tmp_path / "ours", tmp_path / "a.pth", to="official"))
    torch.testing.assert_close(written["model"], dict(torch.load(path)["model"]), atol=1e-6, rtol=0)


def test_official_deit_has_timms_keys_and_official_swin_needs_whole_windows(tmp_path):
    model = tiny_vit(distilled=True)
    peer = timm.models.deit.VisionTransformerDistilled(32, 8, num_classes=5, embed_dim=24, depth=2, num_heads=3)
    peer.load_state_dict(torch.load(swinkit.convert(model, tmp_path / "a.pth", to="official"))["model"])
    assert_same_logits(model, peer.eval(), images(32))
    with pytest.raises(SwinkitError, match="needs whole windows"):
        swinkit.convert(tiny_swin(), tmp_path / "b.pth", to="official", size=40)


@pytest.mark.parametrize("resize", [None, 36, 186])  # 32 / (32 / 186) falls short of 186
def test_folders_keep_labels_and_preprocessing(tmp_path, peer_of, resize):
    model = tiny_vit()
    model.labels, model.label_ids = tuple("abcde"), tuple("vwxyz")
    model.preprocessing = replace(model.preprocessing, resize=resize, mean=(0.1, 0.2, 0.3), interpolation="bilinear")
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 6, 3), dtype=np.uint8)).resize((80, 80))
    ours = ImageLoader(model.preprocessing).prepare(photo)

    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(peer_of(model, "timm", "a")))
    torch.testing.assert_close(transform(photo), ours, atol=0.04, rtol=0)
    assert peer_of(model, "transformers", "b").config.id2label == dict(enumerate("abcde"))
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "b")
    torch.testing.assert_close(processor(photo, return_tensors="pt").pixel_values[0], ours, atol=0.04, rtol=0)
    for folder in "ab":
        loaded = swinkit.load(tmp_path / folder)
        assert (loaded.labels, loaded.preprocessing) == (model.labels, model.preprocessing)
    assert swinkit.load(tmp_path / "a").label_ids == model.label_ids


def test_the_command_writes_a_file_and_reports_mistakes(tmp_path, capsys):
    def run(*flags):
        with pytest.raises(SystemExit) as stopped:
            main(["convert", "--model", str(tmp_path / "m"), "--out", str(tmp_path / "a.pth"), *flags])
        return stopped.value.code, capsys.readouterr().err

    swinkit.save(tiny_swin(), tmp_path / "m")
    assert run("--to", "torchvision", "--num-classes", "2")[0] == 0
    for flags, status, message in [
        (["--to", "timm"], 2, "already exists"),
        (["--to", "tim"], 2, "Did you mean 'timm'"),
        (["--to", "transformers", "--overwrite"], 2, "written as a folder"),
        (["--to", "timm", "--overwrite", "--size", "40"], 1, "shifts before it pads"),
    ]:
        code, said = run(*flags)
        assert (code, message in said) == (status, True)
    assert torch.load(tmp_path / "a.pth")["head.weight"].shape == (2, 32)
