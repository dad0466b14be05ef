"""Presets, names and the Hub."""

import socket
import threading
import time
from dataclasses import replace
from hashlib import sha1
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import huggingface_hub
import peer_models as peers
import pytest
import timm
import torch
import transformers
from helpers import randomise
from huggingface_hub import constants, errors
from peer_models import assert_same_logits, images
from timm.models._hub import save_for_hf

import swinkit
from swinkit import SwinkitError
from swinkit._errors import UsageError
from swinkit.models.network import meta_model
from swinkit.weights import PRESETS
from swinkit.weights.formats import LAYOUTS
from swinkit.weights.formats.timm import shifts_padded_map
from swinkit.weights.state_dicts.layout import recognise


def load_or_skip(name):
    try:
        return swinkit.load(name)
    except SwinkitError as error:
        if "Could not download" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "size"), [("swin_t", (225, 259)), ("vit_b16", (64, 96))])
def test_real_weights_give_transformers_logits(preset, size, caplog):
    model, source = load_or_skip(preset), PRESETS[preset].source
    by_id = load_or_skip(source)
    assert not [record for record in caplog.records if record.name == "swinkit"]
    peer = transformers.AutoModelForImageClassification.from_pretrained(source).eval()
    assert_same_logits(by_id, peer, images(*size), interpolate_pos_encoding=preset == "vit_b16")
    assert_same_logits(model, peer, images(224))  # last, since the peer's Swin then drops a shift for good

    assert by_id.config == model.config
    assert by_id.labels == tuple(peer.config.id2label.values())
    assert (model.labels[0], model.label_ids[0], by_id.label_ids) == ("tench", "n01440764", model.label_ids)
    assert model.preprocessing.resize == {"swin_t": 256, "vit_b16": None}[preset]
    assert by_id.preprocessing == replace(model.preprocessing, resize=None)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("swin_s", "swinv2_t", "deit_ti_distilled") else pytest.mark.slow)
        for name, preset in PRESETS.items()
        if "timm/" in str(preset.source)
    ],
)
def test_a_preset_matches_timms_record_of_its_source(name):
    preset = PRESETS[name]
    config, preprocessing, source, licence = preset.config, preset.preprocessing, preset.source, preset.licence
    record = timm.get_pretrained_cfg(source.removeprefix("timm/"))
    assert (record.hf_hub_id, record.license, record.num_classes) == (source, licence.lower(), 1000)
    assert (record.input_size[1:], record.mean, record.std) == (
        preprocessing.size,
        preprocessing.mean,
        preprocessing.std,
    )
    peer, model = timm.create_model(record.architecture, device="meta"), meta_model(config)
    *_, names = recognise(list(peer.state_dict()), LAYOUTS)
    shapes = {names[key]: tensor.shape for key, tensor in peer.state_dict().items()}
    assert shapes == {key: tensor.shape for key, tensor in model.state_dict().items()}
    if name.startswith("resnet"):
        return
    if not name.startswith("swin"):
        assert peer.blocks[0].attn.num_heads == config.heads
        return
    assert not shifts_padded_map(config)
    attention = [stage.blocks[0].attn for stage in peer.layers]
    assert tuple(attn.window_size[0] for attn in attention) == config.window
    if config.version == 2:
        assert tuple(attn.pretrained_window_size[0] for attn in attention) == (config.pretrained_window or (0,) * 4)


def test_create():
    model = swinkit.create("swin_t", width=12, depths=[1, 2], num_classes=10, in_channels=4, size=32, window=8, std=2)
    assert model(images(32, channels=4)).shape == (2, 10)
    assert (model.config.heads, model.config.window, model.labels, model.training) == ((3, 6), (8, 4), None, True)
    assert (model.preprocessing.size, model.preprocessing.resize, model.preprocessing.std) == ((32, 32), 37, (2,) * 4)
    assert swinkit.create("deit_ti_distilled", depth=1, image_size=(32, 48)).pos_embed.shape == (1, 8, 192)
    with pytest.raises(UsageError, match="Did you mean 'num_classes'"):
        swinkit.create("swin_t", numclasses=3)


@pytest.mark.parametrize("verb", ["load", "create"])
@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("Swin-T", "swin_t"),
        ("swin_tiny", "swin_t"),
        ("swin_small_patch4_window7_224", "swin_s"),
        ("vit_b_16", "vit_b16"),
    ],
)
def test_a_mistyped_preset_gets_a_suggestion(verb, typed, meant):
    with pytest.raises(UsageError, match=f"Did you mean '{meant}'"):
        getattr(swinkit, verb)(typed)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty cache, and a Hub that is offline. `hub(id)` gives the folder in which to cache a repository's files."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def snapshot(repository):
        root = tmp_path / "cache" / f"models--{repository.replace('/', '--')}"
        (root / "refs").mkdir(parents=True)
        (root / "refs" / "main").write_text("0" * 40)
        return root / "snapshots" / ("0" * 40)

    return snapshot


@pytest.mark.parametrize("source", ["a.pth", "runs/a.safetensors", "./runs/a", "/no/such", Path("runs/a"), "a/b/c"])
def test_a_missing_path_is_not_looked_for_on_the_hub(hub, source):
    with pytest.raises(UsageError, match="no file or folder"):
        swinkit.load(source)


@pytest.mark.parametrize("source", ["swin_s", "someone/some-swin"])
def test_no_network_is_a_one_line_error(hub, source, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("waited to try again"))
    with (
        socket.socket() as not_listening,
        pytest.raises(SwinkitError, match=r"^Could not download .* \(no connection\).* Check .*path\.$"),
    ):
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}/" + "{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        swinkit.load(source)


def test_an_unknown_hub_id_is_a_one_line_error(hub, monkeypatch):
    def refuse(*args, **options):
        raise errors.RepositoryNotFoundError.__new__(errors.RepositoryNotFoundError)

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", refuse)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(UsageError, match=r"^someone/typo is not a file or folder here, nor .*`hf auth login`\.$"):
        swinkit.load("someone/typo")


def test_a_cached_hub_id_loads_offline(hub):
    peer = peers.timm_swin(2)
    save_for_hf(peer, hub("someone/swin"), safe_serialization=True)
    for name in ("someone/swin", "hf-hub:someone/swin", "https://huggingface.co/someone/swin"):
        assert_same_logits(swinkit.load(name), peer, images(64))


@pytest.fixture
def served(hub, tmp_path, monkeypatch):
    """A Hub on loopback. The files of a repository go in `served.root / id`, and `served.asked` lists the requests."""

    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return str(server.root) + path.replace("/resolve/main", "").replace("/resolve/", "@")

        def end_headers(self):
            self.send_header("X-Repo-Commit", sha1(self.path.rpartition("/")[0].encode()).hexdigest())
            self.send_header("ETag", sha1(self.path.encode()).hexdigest())
            if not Path(self.translate_path(self.path)).exists():
                has_revision = Path(self.translate_path(self.path)).parent.exists()
                self.send_header("X-Error-Code", "EntryNotFound" if has_revision else "RevisionNotFound")
            super().end_headers()

        def log_message(self, *args):
            server.asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.asked = tmp_path / "served", []
        url = f"http://127.0.0.1:{server.server_port}/" + "{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "safe"),
    [("swin_s", True), ("swin_b_384", False), ("swinv2_l", True), ("vit_s16", True), ("deit_ti_distilled", False)],
)
def test_a_preset_downloads_what_timm_publishes_and_only_once(served, monkeypatch, caplog, name, safe):
    """The real architecture, windows and size, but narrow and shallow."""
    preset = PRESETS[name]
    ours, theirs = {"width": 24, "depth": 1}, {"embed_dim": 24, "depth": 1}
    if name.startswith("swin"):
        ours = {"width": 8, "depths": (2, 1, 2, 1), "heads": (1, 1, 2, 2)}
        theirs = {"embed_dim": 8, "depths": ours["depths"], "num_heads": ours["heads"]}
    monkeypatch.setitem(PRESETS, name, replace(preset, backbone=replace(preset.backbone, **ours)))
    peer = randomise(timm.create_model(preset.source.removeprefix("timm/"), **theirs)).eval()
    (served.root / preset.source).mkdir(parents=True)
    save_for_hf(peer, served.root / preset.source, safe_serialization=safe)

    model = swinkit.load(name)
    assert_same_logits(model, peer, images(*model.preprocessing.size))
    assert (model.labels[0], model.label_ids[0], model.preprocessing) == ("tench", "n01440764", preset.preprocessing)
    assert served.asked and not [record for record in caplog.records if record.name == "swinkit"]
    served.asked.clear()
    swinkit.load(name)
    assert not served.asked

    assert swinkit.load(preset.source).config == model.config
    served.shutdown()
    served.server_close()
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("waited to try again"))
    assert swinkit.load(preset.source).config == model.config


def test_a_segmenters_preset_downloads_its_labels_too_and_only_once(served):
    peer = peers.transformers_upernet(id2label=dict(enumerate("abcde")))
    peer.save_pretrained(served.root / "openmmlab/upernet-swin-tiny")
    transformers.SegformerImageProcessor().save_pretrained(served.root / "openmmlab/upernet-swin-tiny")
    for name in ("openmmlab/upernet-swin-tiny", "upernet_swin_t"):
        served.asked.clear()
        model = swinkit.load(name)
        assert_same_logits(model, peer, images(45, 64))
        assert (model.labels, model.preprocessing) == (tuple("abcde"), PRESETS["upernet_swin_t"].preprocessing)
        assert bool(served.asked) == ("/" in name)


def tiny(labels="ab", **fields):
    model = swinkit.create("swin_t", width=8, depths=(1, 1), heads=(1, 1), size=56, num_classes=len(labels), **fields)
    model.labels = tuple(labels)
    return model.eval()


def test_a_revision_can_be_named(served, monkeypatch):
    for revision, labels in ("", "ab"), ("@v1.0", "cd"), ("@refs%2Fpr%2F7", "ef"):
        swinkit.save(tiny(labels), served.root / f"me/swin{revision}")
    names = {"me/swin": "ab", "me/swin@main": "ab", "me/swin@v1.0": "cd", "hf-hub:me/swin@refs/pr/7": "ef"}
    names |= {
        "https://huggingface.co/me/swin/tree/v1.0": "cd",
        "https://huggingface.co/me/swin/tree/refs%2Fpr%2F7": "ef",
    }
    with pytest.raises(UsageError, match="no branch, tag or commit 'v2'"):
        swinkit.load("me/swin@v2")
    for offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert {name: "".join(swinkit.load(name).labels) for name in names} == names


def test_a_repository_that_was_fetched_whole_loads_offline_without_its_optional_files(hub):
    model, folder = tiny(), hub("me/swin")
    swinkit.convert(model, folder, to="transformers")
    (folder / "preprocessor_config.json").unlink()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    loaded = swinkit.load("me/swin")
    assert_same_logits(loaded, model, images(56))
    assert loaded.source == folder  # by which training knows that a detector's heads are trained


@pytest.mark.parametrize("layout", ["swinkit", "transformers", "timm"])
def test_a_config_beside_a_file_is_used_when_the_tensors_fit_it(tmp_path, caplog, layout):
    swinkit.convert(tiny("abc", mean=0.25), tmp_path, to=layout)
    (tmp_path / "model.safetensors").rename(tmp_path / "best.safetensors")
    caplog.clear()
    loaded = swinkit.load(tmp_path / "best.safetensors")
    assert (loaded.labels, loaded.preprocessing.mean) == (tuple("abc"), (0.25,) * 3) and not caplog.records

    other = tiny("ab")
    torch.save(other.state_dict(), tmp_path / "other.pth")
    for config in None, "{ cut off":
        if config:
            (tmp_path / "config.json").write_text(config)
        loaded = swinkit.load(tmp_path / "other.pth")
        assert loaded.labels is None and "without the config.json" in caplog.text
        assert torch.equal(loaded.head.weight, other.head.weight)


def test_simmims_name_for_the_bias_network(tmp_path):
    model = randomise(swinkit.create("swinv2_t", num_classes=3, width=8, depths=(2, 2), heads=(1, 1), size=64)).eval()
    swinkit.convert(model, tmp_path / "a.pth", to="official")
    state = torch.load(tmp_path / "a.pth")["model"]
    torch.save({key.replace("cpb_mlp", "rpe_mlp"): tensor for key, tensor in state.items()}, tmp_path / "b.pth")
    assert_same_logits(swinkit.load(tmp_path / "b.pth"), model, images(64))


def test_a_model_too_large_for_memory_is_refused_before_it_is_built(tmp_path, monkeypatch):
    monkeypatch.setattr("swinkit.weights.memory.physical_memory", lambda: float("inf"))
    with pytest.raises(UsageError, match=r"width 16,384 has [\d,]+ parameters, and the limit is"):
        swinkit.create("swin_t", width=16_384, heads=(1, 1, 1, 1))
    swinkit.save(tiny(), tmp_path)
    monkeypatch.setattr("swinkit.weights.memory.physical_memory", lambda: 5e8)
    with pytest.raises(UsageError, match=r"10,000,000 outputs .* do not fit"):
        swinkit.load(tmp_path, num_classes=10**7)


def test_an_exported_model_is_named_as_such(hub):
    with pytest.raises(UsageError, match="is an exported model"):
        swinkit.info("runs/a.ONNX")


def test_a_shard_outside_the_folder_is_refused(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../b.safetensors"}}')
    with pytest.raises(SwinkitError, match="files beside it"):
        swinkit.load(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(SwinkitError, match=r"Found no model\.safetensors"):
        swinkit.load(tmp_path)
