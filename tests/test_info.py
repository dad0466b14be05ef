import json

import huggingface_hub
import pytest
import torch
from helpers import tiny_swin, tiny_vit
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import swinkit
from swinkit import ops
from swinkit.cli import main


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *args: pytest.fail("asked the Hub"))


def test_the_papers_counts():
    report = swinkit.info()
    found = {p["name"]: (round(p["parameters"] / 1e6), round(p["multiply_adds"] / 1e9, 1)) for p in report["presets"]}
    papers = {
        "swin_t": (28, 4.5),
        "swin_s": (50, 8.7),
        "swin_b": (88, 15.4),
        "swin_b_384": (88, 47.1),
        "swin_l": (197, 34.5),
        "swin_l_384": (197, 103.9),
        "swinv2_t": (28, 5.9),
    }
    assert {name: found[name] for name in papers} == papers
    assert report["parameters"] == 28_288_354
    assert [stage["shape"] for stage in report["stages"]] == [(96, 56, 56), (192, 28, 28), (384, 14, 14), (768, 7, 7)]


@pytest.mark.parametrize(
    "make",
    [tiny_swin, lambda: tiny_swin(mlp_ratio=2.5, in_channels=1), lambda: tiny_vit(distilled=True, image_size=(64, 96))],
)
def test_multiply_adds_are_those_that_torch_counts(make):
    model = make()
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model(torch.zeros(1, model.config.in_channels, 64, 96))
    assert 2 * swinkit.info(model, size=(64, 96))["multiply_adds"] == counter.get_total_flops()


@pytest.mark.parametrize("make", [tiny_swin, tiny_vit])
def test_shapes_and_parameters_are_the_models(tmp_path, make):
    model = make()
    swinkit.save(model, tmp_path)
    shapes = [tuple(found.shape[1:]) for found in model.features(torch.zeros(1, 3, 37, 5))]
    assert [stage["shape"] for stage in swinkit.info(tmp_path, size=(37, 5))["stages"]] == shapes
    assert swinkit.info(tmp_path)["parameters"] == sum(parameter.numel() for parameter in model.parameters())


def test_the_command(capsys):
    def run(*flags):
        with pytest.raises(SystemExit) as stopped:
            main(["info", "--device", "cpu", *flags])
        assert stopped.value.code == 0
        return capsys.readouterr().out

    text = run()
    for fact in ("28,288,354", "4.5 G", "768 x 7 x 7", "MIT", "google/vit-base-patch16-224"):
        assert fact in text
    report = json.loads(run("--model", "swin_b", "--size", "384", "--window", "12", "--json"))
    twin = next(preset for preset in report["presets"] if preset["name"] == "swin_b_384")
    assert (report["parameters"], report["multiply_adds"]) == (twin["parameters"], twin["multiply_adds"])
    assert report["kernel"] == ops.kernel_name(torch.device("cpu"))
