"""Our own format."""

import json
import math
import os
import shutil
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from helpers import tiny_swin, tiny_vit
from peer_models import assert_same_logits, images
from safetensors.torch import save_file
from torch import nn

import swinkit
from swinkit import SwinkitError
from swinkit.models.image_record import ImageRecord

# Format version 1. Users hold such folders, so nothing down to `test_version_1` may change.
SHARED = '"in_channels": 2, "num_classes": 3, "image_size": [8, 12], "mlp_ratio": 2.0, "qkv_bias": true, '
SHARED += '"dropout": 0.0, "drop_path": 0.1, "patch_size": 2, "width": 4, "norm_eps": 1e-05, "init": "fixed"'
SWIN = '"type": "swin", "depths": [2, 1], "heads": [1, 2], "window": [2, 2], "shift": true, "keep_shift": false, '
SWIN += '"position": "both", "patch_norm": true, "output_norms": [0], "patch_pool": false'
ARCHITECTURES = {
    "swin": SWIN + ', "version": 1, "pretrained_window": null',
    "swinv2": SWIN + ', "version": 2, "pretrained_window": [3, 2]',
    "deit": '"type": "vit", "depth": 1, "heads": 2, "distilled": true, "position": "absolute", "antialias": true',
}
CONFIG = """{"format_version": 1, "task": "classify", "architecture": {%s, %s},
"preprocessing": {"size": [8, 12], "resize": 14, "interpolation": "bilinear", "mean": [0.5, 0.25], "std": [0.2, 0.1],
"ranges": [[0, 4095], [10, 20]]}, "multi_label": true, "labels": ["ant", "b\\u00e9e", "cat"], "label_ids": null}"""


def version_1_shapes(kind):
    shapes = {}

    def layer(name, *shape):
        shapes.update({f"{name}.weight": shape, f"{name}.bias": shape[:1]})

    layer("patch_embed.proj", 4, 2, 2, 2)
    blocks = {"stages.0.blocks.0": 4, "stages.0.blocks.1": 4, "stages.1.blocks.0": 8}
    for block, width in ({"blocks.0": 4} if kind == "deit" else blocks).items():
        for name, shape in {"norm1": (1,), "norm2": (1,), "attn.qkv": (3, 1), "attn.proj": (1, 1)}.items():
            layer(f"{block}.{name}", *(width * times for times in shape))
        layer(f"{block}.mlp.fc1", 2 * width, width)
        layer(f"{block}.mlp.fc2", width, 2 * width)
        if kind == "swin":
            shapes[f"{block}.attn.relative_position_bias_table"] = (9, width // 4)
        if kind == "swinv2":
            shapes[f"{block}.attn.q_bias"] = shapes[f"{block}.attn.v_bias"] = (width,)
            shapes[f"{block}.attn.logit_scale"] = (width // 4, 1, 1)
            shapes[f"{block}.attn.cpb_mlp.2.weight"] = (width // 4, 512)
            layer(f"{block}.attn.cpb_mlp.0", 512, 2)
            del shapes[f"{block}.attn.qkv.bias"]
    layer("norm", width)
    layer("head", 3, width)
    if kind == "deit":
        layer("head_dist", 3, 4)
        return shapes | {"cls_token": (1, 1, 4), "dist_token": (1, 1, 4), "pos_embed": (1, 26, 4)}
    layer("patch_embed.norm", 4)
    layer("output_norms.0", 4)
    layer("stages.1.downsample.norm", 16 if kind == "swin" else 8)
    return shapes | {"pos_embed": (1, 24, 4), "stages.1.downsample.reduction.weight": (8, 16)}


def wave(shape, phase):
    return torch.sin(torch.arange(math.prod(shape), dtype=torch.float64) ** 2 % 101 + phase).float().view(shape)


def write_version_1(folder, kind="swin"):
    shapes = sorted(version_1_shapes(kind).items())
    save_file({key: wave(shape, i) for i, (key, shape) in enumerate(shapes)}, folder / "model.safetensors")
    (folder / "config.json").write_text(CONFIG % (ARCHITECTURES[kind], SHARED))


@pytest.mark.parametrize(
    ("kind", "logits"),
    [
        ("swin", [1.85261, -0.33629, -1.32037]),
        ("swinv2", [2.49412, 2.00907, -2.51236]),
        ("deit", [0.22486, 0.02472, -0.17016]),
    ],
)
def test_version_1(tmp_path, kind, logits):
    write_version_1(tmp_path, kind)
    model = swinkit.load(tmp_path)
    assert model(wave((1, 2, 9, 14), 0))[0].tolist() == pytest.approx(logits, abs=1e-4)
    assert (model.labels, model.label_ids, model.multi_label) == (("ant", "bée", "cat"), None, True)
    steps = model.preprocessing
    assert (steps.size, steps.resize, steps.interpolation) == ((8, 12), 14, "bilinear")
    assert (steps.mean, steps.std, steps.ranges) == ((0.5, 0.25), (0.2, 0.1), ((0, 4095), (10, 20)))


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("format_version", 4, "format version 4.*Upgrade"),
        ("format_version", ..., "lacks 'format_version'"),
        ("task", "dance", "task is 'dance'"),
        ("architecture.type", "mixer", "architecture is 'mixer'"),
        ("architecture.heads", ..., "lacks heads"),
        ("architecture.colour", 1, "no field 'colour'"),
        ("architecture.depths", [10**9, 1], "at most 256 blocks"),
        ("architecture.depths", [1] * 10**4, "at most 8 stages"),
        ("architecture.width", 10**30, "width is at most"),
        ("architecture.width", 16000, "misshapen"),
        ("architecture.window", [10**6, 2], "window is at most"),
        ("architecture.shift", "no", "shift takes true or false"),
        ("architecture.mlp_ratio", math.nan, "finite"),
        ("preprocessing.size", [10**6, 5], "sides are from 1"),
        ("preprocessing.std", [1, 0], "std must be above 0"),
        ("preprocessing.mean", [1], "1 values for 2 channels"),
        ("labels", ["a"], "1 labels for a head of 3"),
        ("labels", "abc", "labels takes a list"),
    ],
)
def test_a_bad_config_is_refused(tmp_path, path, value, message):
    write_version_1(tmp_path)
    record = place = json.loads((tmp_path / "config.json").read_text())
    *parents, name = path.split(".")
    for parent in parents:
        place = place[parent]
    if value is ...:
        del place[name]
    else:
        place[name] = value
    (tmp_path / "config.json").write_text(json.dumps(record))
    with pytest.raises(SwinkitError, match=f"Cannot load {tmp_path}.*{message}"):
        swinkit.load(tmp_path)


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 1', "[" * 10**5])
def test_a_config_that_is_no_json_object_is_refused(tmp_path, text):
    write_version_1(tmp_path)
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(SwinkitError, match=r"config\.json.*JSON"):
        swinkit.load(tmp_path)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny_swin(shift=False, position="none", patch_norm=False, qkv_bias=False),
        lambda: tiny_swin(version=2, pretrained_window=(3, 2), position="absolute", output_norms=(0, 1)),
        lambda: tiny_vit(distilled=True, antialias=False),
    ],
)
def test_round_trip(tmp_path, make):
    model = make()
    model.labels, model.label_ids = np.array(["猫", "a\nb", "\udcff", "=1", ""]), range(5)
    model.preprocessing = replace(model.preprocessing, mean=[0.1, 0.2, 0.3], resize=None)
    swinkit.save(model, tmp_path / "m")
    assert sorted(file.name for file in (tmp_path / "m").iterdir()) == ["config.json", "model.safetensors"]
    assert len({file.stat().st_mode for file in (tmp_path / "m").iterdir()}) == 1
    for source in ("m", "m/model.safetensors", "m/config.json"):
        loaded = swinkit.load(tmp_path / source)
        assert_same_logits(loaded, model, images(19, 45))
        assert (loaded.config, loaded.labels, loaded.label_ids) == (model.config, tuple(model.labels), tuple("01234"))
        assert loaded.preprocessing == replace(model.preprocessing, mean=(0.1, 0.2, 0.3))
        assert not loaded.training
        assert all(parameter.requires_grad for parameter in loaded.parameters())


def test_a_run_folder_loads_its_best_weights(tmp_path):
    best = tiny_swin()
    swinkit.save(tiny_swin(), tmp_path / "last")
    swinkit.save(best, tmp_path / "best")
    assert_same_logits(swinkit.load(tmp_path), best, images(32))
    assert swinkit.load(tmp_path).source == tmp_path.resolve() / "best"


def test_a_loaded_model_does_not_depend_on_its_file(tmp_path):
    model = tiny_swin()
    swinkit.save(model, tmp_path)
    loaded = swinkit.load(tmp_path)
    with (tmp_path / "model.safetensors").open("rb+") as file:
        file.write(bytes(os.fstat(file.fileno()).st_size))
    assert_same_logits(loaded, model, images(32))


def test_save_overwrites_only_when_asked(tmp_path):
    first, second = tiny_swin(), tiny_vit()
    swinkit.save(first, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SwinkitError, match="already exists"):
        swinkit.save(second, tmp_path)
    assert_same_logits(swinkit.load(tmp_path), first, images(32))
    swinkit.save(second, tmp_path, overwrite=True)
    assert_same_logits(swinkit.load(tmp_path), second, images(32))
    assert (tmp_path / "notes.txt").read_text() == "mine"
    with pytest.raises(SwinkitError, match="written as a folder"):
        swinkit.save(first, tmp_path / "model.pth")


@pytest.mark.parametrize("head", [lambda: nn.Linear(32, 2), nn.Identity])
def test_a_replaced_head_is_saved_without_the_old_labels(tmp_path, head):
    model = tiny_swin()
    model.labels, model.head = tuple("abcde"), head()
    swinkit.save(model, tmp_path)
    assert_same_logits(swinkit.load(tmp_path), model, images(32))
    assert swinkit.load(tmp_path).labels is None


def lora(model):
    config = peft.LoraConfig(target_modules=["qkv"], modules_to_save=["head"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def compiled_blocks(model):
    model.stages[0] = torch.compile(model.stages[0], backend="eager")
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.compile(model, backend="eager"),
        lambda model: torch.compile(nn.DataParallel(model), backend="eager"),
        torch.optim.swa_utils.AveragedModel,
        compiled_blocks,
        lora,
    ],
)
def test_a_wrapped_model_is_saved_and_left_as_it_was(tmp_path, wrap):
    wrapped = wrap(tiny_swin()).eval()
    keys = list(wrapped.state_dict())
    swinkit.save(wrapped, tmp_path)
    assert list(wrapped.state_dict()) == keys
    with torch.compiler.set_stance("force_eager"):
        assert_same_logits(swinkit.load(tmp_path), wrapped, images(32))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m, "head", nn.Sequential(nn.ReLU(), nn.Linear(32, 2))), "`head` was changed"),
        (lambda m: setattr(m.patch_embed, "proj", nn.Conv2d(3, 16, 4, 2)), "`patch_embed.proj` was changed"),
        (lambda m: setattr(m.patch_embed, "proj", nn.Conv2d(1, 16, 4, 4)), "mean has 3 values for 1 channels"),
        (lambda m: setattr(m, "extra", nn.Linear(1, 1)), "unexpected extra.weight"),
        (lambda m: setattr(m, "labels", ["a", "b"]), "2 labels for a head of 5"),
    ],
)
def test_a_model_that_would_not_load_is_not_saved(tmp_path, change, message):
    model = tiny_swin()
    change(model)
    with pytest.raises(SwinkitError, match=message):
        swinkit.save(model, tmp_path / "m")
    assert not any(tmp_path.iterdir())


def test_the_image_record_outlasts_a_new_head_and_the_regress_task_does_not(tmp_path):
    model = tiny_swin()
    model.task, model.image_record = "regress", ImageRecord(b"abcdefghijkl", b"mnopqr")
    swinkit.save(model, tmp_path / "a")
    loaded = swinkit.load(swinkit.convert(tmp_path / "a", tmp_path / "b", to="swinkit"))
    assert (loaded.task, loaded.image_record) == ("regress", model.image_record)
    headless = swinkit.load(tmp_path / "a", num_classes=0)
    assert (headless.task, headless.image_record) == ("classify", model.image_record)
    config = tmp_path / "a" / "config.json"
    config.write_text(config.read_text().replace("bW5vcHFy", "bW5v"))
    with pytest.raises(SwinkitError, match="image_record is cut off"):
        swinkit.load(tmp_path / "a")


@pytest.mark.parametrize("layout", ["swinkit", "transformers"])
def test_a_kill_at_any_step_of_an_overwrite_leaves_one_whole_model(tmp_path, monkeypatch, layout):
    models = {}
    for labels in ("cat", "dog"), ("ant", "bee"):
        models[labels] = swinkit.create("swin_t", num_classes=2, width=8, depths=(1, 1), heads=(1, 1), size=56)
        models[labels].labels = labels
    (old, new), folder, snapshots = models.values(), tmp_path / "m", []
    swinkit.convert(old, folder, to=layout)
    (folder / "notes.txt").write_text("mine")

    def after_a_snapshot(step):
        def run(*args, **options):
            snapshots.append(shutil.copytree(folder, tmp_path / str(len(snapshots))))
            return step(*args, **options)

        return run

    with monkeypatch.context() as patch:
        for name in "replace", "rename", "unlink", "rmdir":
            patch.setattr(os, name, after_a_snapshot(getattr(os, name)))
        swinkit.convert(new, folder, to=layout, overwrite=True)
    files, found = sorted(path.name for path in folder.iterdir()), set()
    for snapshot in snapshots:
        loaded = swinkit.load(snapshot)
        assert torch.equal(loaded.head.weight, models[loaded.labels].head.weight)
        found.add(loaded.labels)
        if (snapshot / "model.safetensors").exists():  # as a program that knows only the usual files finds it
            plain = shutil.copytree(snapshot, tmp_path / f"plain{snapshot.name}", ignore=shutil.ignore_patterns(".*"))
            loaded = swinkit.load(plain)
            assert torch.equal(loaded.head.weight, models[loaded.labels].head.weight)
        swinkit.convert(old, snapshot, to=layout, overwrite=True)
        assert swinkit.load(snapshot).labels == old.labels and not (snapshot / ".pending").exists()
    assert found == models.keys() and "notes.txt" in files and not [name for name in files if name[0] == "."]
