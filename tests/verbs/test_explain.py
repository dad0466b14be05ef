"""`swinkit.explain` and its command, as a user calls them."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from helpers import tiny_swin, tiny_vit
from image_files import picture, write_images
from PIL import Image

import swinkit
from swinkit.cli import main


@pytest.fixture
def model():
    model = tiny_swin()
    model.labels, model.label_ids = (
        ("Tabby cat, tabby", "crane", "crane", "1", "$dog\n"),
        ("n0", "n1", "n2", "n3", "n4"),
    )
    return model


@pytest.fixture
def run(model, tmp_path, monkeypatch, capsys):
    swinkit.save(model, tmp_path / "model")
    monkeypatch.chdir(write_images(tmp_path, ["photos/a.png", "photos/sub/a.png"]))

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(["explain", *line.split()])
        return stop.value.code, *capsys.readouterr()

    return run


def maps_of(model, **options):
    """Every map of one photo, in one array. All five classes are explained, so at least one map is not blank."""
    photo, extra = picture(), {"pixel": (30, 20)} if hasattr(model, "stages") else {}
    results = [next(swinkit.explain(model, photo, label=index, **extra, **options)) for index in range(5)]
    others = [found.map for found in results[0].attention] or [results[0].rollout]
    return np.stack([*(result.heat_map for result in results), *others])


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("make", [tiny_swin, lambda: tiny_vit(distilled=True)])
def test_the_explained_class_is_the_predicted_one_at_any_batch_size(make, multi_label):
    model, photos = make(), [picture(40 + seed, 90 - 20 * seed, seed) for seed in range(3)]
    model.multi_label = multi_label
    together, alone = (swinkit.explain(model, photos, batch_size=size) for size in (3, 1))
    for one, other, predicted in zip(together, alone, swinkit.predict(model, photos), strict=True):
        best = predicted.labels[0]
        assert (one.label, one.index, one.score) == (best.label, best.index, pytest.approx(best.score, abs=1e-5))
        np.testing.assert_allclose(one.heat_map, other.heat_map, atol=1e-3)


@pytest.mark.parametrize("make", [tiny_swin, tiny_vit])
def test_the_callers_model_and_gradient_mode_are_left_alone(make):
    model = make()
    expected, before = maps_of(model), {name: value.clone() for name, value in model.state_dict().items()}
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            np.testing.assert_allclose(maps_of(model), expected, atol=1e-4)
            assert not torch.is_grad_enabled()
    model.train().checkpointing = True
    np.testing.assert_allclose(maps_of(model), expected, atol=1e-4)
    assert model.training and model.checkpointing
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    with torch.inference_mode():
        made_in_inference_mode = make()
        made_in_inference_mode.load_state_dict(before)
        np.testing.assert_allclose(maps_of(made_in_inference_mode), expected, atol=1e-4)
    for variant in (made_in_inference_mode, model.eval().requires_grad_(False), torch.nn.DataParallel(model)):
        extra = {"pixel": (30, 20)} if make is tiny_swin else {}
        maps = [next(swinkit.explain(variant, picture(), label=index, **extra)).heat_map for index in range(5)]
        np.testing.assert_allclose(maps, expected[:5], atol=1e-4)
    assert np.abs(maps_of(model, precision="bf16") - expected).mean() < 0.03


@pytest.mark.parametrize("make", [tiny_swin, tiny_vit])
def test_lora_and_compiled_models_give_the_same_maps_as_plain_ones(make):
    model = make()
    np.testing.assert_allclose(maps_of(torch.compile(model, backend="eager")), maps_of(model), atol=1e-4)
    config = peft.LoraConfig(target_modules=["qkv", "fc1"], modules_to_save=["head"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).eval()
    np.testing.assert_allclose(maps_of(adapted), maps_of(adapted.merge_and_unload()), atol=1e-3)


@pytest.mark.parametrize(
    ("label", "index"),
    [("TABBY", 0), (" tabby_cat ", 0), ("n2", 2), (1, 1), (np.int64(4), 4), ("2", 2), ("1", 3), (0, 0)],
)
def test_a_label_is_a_name_a_synonym_a_synset_or_an_index(model, label, index):
    assert next(swinkit.explain(model, picture(), label=label)).index == index


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "cranee"}, "Did you mean 'crane'"),
        ({"label": "crane"}, "names 2 of the model's classes.*n1.*n2"),
        ({"label": "5"}, "from 0 to 4"),
        ({"label": -1}, "from 0 to 4"),
        ({"label": ["crane"]}, "takes one class"),
        ({"pixel": (0.5, 0.5)}, "whole numbers"),
        ({"pixel": (-1, 2)}, "whole numbers"),
        ({"pixel": 3}, "x and y"),
        ({"top_k": 3}, "no option 'top_k'"),
    ],
)
def test_wrong_options_are_refused_at_the_call(model, options, message):
    with pytest.raises(ValueError, match=message):
        swinkit.explain(model, picture(), **options)


def test_models_that_cannot_be_explained_are_refused():
    tiny = {"num_classes": 3, "head_width": 16, "width": 12, "depths": (1, 1, 1, 1), "size": 64}
    for model, options, message in [
        (swinkit.create("upernet_swin_t", **tiny), {}, "this is a segmentation model"),
        (swinkit.create("mask_rcnn_swin_t", **tiny), {}, "this is a detection model"),
        ("model.ONNX", {}, "ONNX file gives no gradients"),
        (tiny_swin(num_classes=0), {}, "no head"),
        (tiny_vit(), {"pixel": (1, 1)}, "this model has none"),
    ]:
        with pytest.raises(ValueError, match=message):
            swinkit.explain(model, picture(), **options)


def test_results_stream_and_one_failure_does_not_stop_the_rest(model):
    photos = iter([picture(), picture(10, 10), "missing.jpg", picture(seed=1), picture()])
    results = swinkit.explain(model, photos, pixel=(30, 20), batch_size=4)
    first, small, missing, fourth = (next(results) for _ in range(4))
    assert len(list(photos)) == 1
    assert small.error.endswith("of its 10 x 10 pixels, it sees x from 1 to 8 and y from 1 to 8")
    assert (missing.path, missing.heat_map, missing.rollout, missing.attention) == ("missing.jpg", None, None, ())
    (alone,) = swinkit.explain(model, picture(seed=1), pixel=(30, 20))
    np.testing.assert_allclose(fourth.attention[-1].map, alone.attention[-1].map, atol=1e-5)
    assert first.error is None and first.rollout is None


def test_a_blank_map_has_no_peak_and_broken_weights_are_an_error(model, tmp_path):
    torch.nn.init.zeros_(model.head.weight)
    (result,) = swinkit.explain(model, picture(), label=4, out=tmp_path)
    assert result.peak is None and not result.heat_map.any() and Path(result.pictures[0]).is_file()
    torch.nn.init.constant_(model.head.weight, torch.nan)
    assert "not finite" in next(swinkit.explain(model, picture())).error


def test_the_command_writes_pictures_and_json(run):
    Path("photos/b.png").touch()
    status, out, err = run("photos --model model --out out --json --label n4 --pixel 30,20 --size 24x40")
    lines = [json.loads(line) for line in out.splitlines()]
    assert status == 1 and "photos/b.png: the file is empty" in err
    assert lines[1] == {"path": "photos/b.png", "error": "the file is empty"}
    assert lines[2]["pictures"] == ["out/photos/sub/a.png.png", "out/photos/sub/a.png.attention.png"]
    assert list(lines[0]) == ["path", "label", "index", "score", "peak", "seen", "pictures"]
    assert len(list(Path("out").rglob("*.png"))) == 4

    assert run("photos --model model --out out")[0] == 2
    options = {"label": "n4", "pixel": (30, 20), "size": (24, 40), "out": "out", "overwrite": True}
    assert lines == [result.to_dict() for result in swinkit.explain("model", "photos", **options)]


def test_the_command_prints_text_and_refuses_wrong_usage(run):
    status, out, _ = run("photos/a.png --model model --out out --label 4")
    assert status == 0 and out.endswith("%  $dog\\n\n  out/a.png.png\n")
    for flags in ("", "--out new --pixel 3", "--out new --label bird", "--out photos/a.png"):
        assert run(f"photos --model model {flags}")[0] == 2
    assert not Path("new").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "repository"),
    [("swin_t", "microsoft/swin-tiny-patch4-window7-224"), ("vit_b16", "google/vit-base-patch16-224")],
)
def test_a_pretrained_model_highlights_the_object_of_the_given_label(real_data, require_hub_model, name, repository):
    data = real_data("imagenet-500")
    require_hub_model(repository)
    model = swinkit.load(name)
    synsets, pair = ("n02120505", "n01601694"), Image.new("RGB", (448, 224))  # a fox and a bird
    for half, synset in enumerate(synsets):
        with Image.open(next((data / synset).iterdir())) as photo:
            pair.paste(photo.resize((224, 224)), (224 * half, 0))
    assert [next(swinkit.explain(model, pair, label=synset)).peak[0] // 224 for synset in synsets] == [0, 1]
