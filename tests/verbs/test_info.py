import json
import subprocess
import sys
from collections import Counter

import huggingface_hub
import pytest
import torch
from helpers import tiny_swin, tiny_vit
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import swinkit
from swinkit import ops
from swinkit.cli import main
from swinkit.models import build
from swinkit.models.costs import model_costs
from swinkit.models.heads import dense_config
from swinkit.models.heads.upernet import UperNetConfig
from swinkit.models.network import meta_model
from swinkit.weights import PRESETS


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *args: pytest.fail("asked the Hub"))


def test_classifier_counts_match_the_papers():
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
    scores = {preset["name"]: preset["scores"] for preset in report["presets"]}
    assert (scores["mask_rcnn_swin_t_coco"], scores["swin_t"]) == ({"box_ap": 0.46, "mask_ap": 0.416}, None)
    assert [stage["shape"] for stage in report["stages"]] == [(96, 56, 56), (192, 28, 28), (384, 14, 14), (768, 7, 7)]


@pytest.mark.parametrize(
    "make",
    [
        tiny_swin,
        lambda: tiny_swin(mlp_ratio=2.5, in_channels=1),
        lambda: tiny_swin(patch_pool=True),
        lambda: tiny_vit(distilled=True, image_size=(64, 96)),
    ],
)
def test_classifier_multiply_adds_match_the_torch_flop_counter(make):
    model = make()
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model(torch.zeros(1, model.config.in_channels, 64, 96))
    assert 2 * swinkit.info(model, size=(64, 96))["multiply_adds"] == counter.get_total_flops()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size", "millions", "billions"),
    [
        ("upernet_swin_t", (512, 2048), 60, 945),
        ("upernet_swin_s", (512, 2048), 81, 1038),
        ("mask_rcnn_swin_t", (800, 1280), 48, 267),
        ("cascade_mask_rcnn_swin_t", (800, 1280), 86, 745),
        ("cascade_mask_rcnn_swin_b", (800, 1280), 145, 982),
        ("atss_swin_t", (800, 1280), 36, 215),
        ("sparse_rcnn_swin_t", (800, 1280), 110, 172),
    ],
)
def test_segmenter_and_detector_counts_match_the_papers(name, size, millions, billions):
    """The papers count slightly more multiply-adds, since `info` leaves out padded tokens, norms and upsampling."""
    report = swinkit.info(name, size=size)
    assert report["parameters"] == sum(parameter.numel() for parameter in meta_model(PRESETS[name].config).parameters())
    assert round(report["parameters"] / 1e6) == millions
    assert 0.97 * billions < report["multiply_adds"] / 1e9 < billions


def detector(head, **choices):
    """An R-CNN head adds one dummy row to its input, so 199 proposals cost the 200 that `info` counts."""
    regions = {} if head == "atss" else {"fc_width": 16, "proposals": 199}
    return lambda backbone: dense_config(head, backbone, 3, width=8, anchor_scale=1, **regions, **choices)


@pytest.mark.slow
@pytest.mark.parametrize("backbone", [lambda: tiny_swin(depths=(1, 1, 1), heads=(1, 2, 4), window=(2,) * 3), tiny_vit])
@pytest.mark.parametrize(
    "design",
    [
        lambda backbone: UperNetConfig(backbone=backbone.headless(), num_classes=3, width=8, pool_sizes=(1, 5)),
        lambda backbone: UperNetConfig(backbone=backbone.headless(), num_classes=3, width=8, auxiliary_width=0),
        detector("rcnn"),
        detector("cascade", masks=True),
        detector("atss"),
        detector("rcnn", light=True, masks=True),
        detector("cascade", light=True),
        detector("atss", light=True),
    ],
)
@torch.no_grad()
def test_dense_head_multiply_adds_match_the_torch_flop_counter(backbone, design):
    model, x = build(design(backbone().config)).eval(), torch.randn(1, 3, 91, 130)
    with FlopCounterMode(display=False) as whole, sdpa_kernel(SDPBackend.MATH):
        model(x, **({"min_score": 0, "max_detections": 99, "paste": False} if model.task == "detect" else {}))
    with FlopCounterMode(display=False) as first, sdpa_kernel(SDPBackend.MATH):
        model.backbone.features(x)
    flops = Counter(whole.get_flop_counts()["Global"]) - Counter(first.get_flop_counts()["Global"])
    report = swinkit.info(model, size=(91, 130))
    # The head's remaining matrix products implement pooling, which `info` does not count.
    assert 2 * report["head"]["multiply_adds"] == flops[torch.ops.aten.convolution] + flops[torch.ops.aten.addmm]
    assert report["multiply_adds"] == report["head"]["multiply_adds"] + sum(
        s["multiply_adds"] for s in report["stages"]
    )
    assert swinkit.info(model)["parameters"] == sum(parameter.numel() for parameter in model.parameters())
    assert report["task"] == model.task


@pytest.mark.slow
@pytest.mark.parametrize(  # presets that differ only in their weights are counted once
    "name", [*{preset.recorded_costs: name for name, preset in PRESETS.items() if preset.recorded_costs}.values()]
)
def test_recorded_costs_match_the_counted_ones(name):
    preset = PRESETS[name]
    assert preset.recorded_costs == model_costs(preset.config, preset.preprocessing.size)[0]


def test_info_imports_neither_torchvision_nor_the_compiler():
    code = "import sys, swinkit; swinkit.info(); print({'torchvision', 'torch._dynamo'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("make", [tiny_swin, tiny_vit])
def test_shapes_and_parameter_counts_match_the_model(tmp_path, make):
    model = make()
    swinkit.save(model, tmp_path)
    shapes = [tuple(found.shape[1:]) for found in model.features(torch.zeros(1, 3, 37, 5))]
    assert [stage["shape"] for stage in swinkit.info(tmp_path, size=(37, 5))["stages"]] == shapes
    assert swinkit.info(tmp_path)["parameters"] == sum(parameter.numel() for parameter in model.parameters())


def test_the_command_prints_text_and_json(capsys):
    def run(*flags):
        with pytest.raises(SystemExit) as stopped:
            main(["info", "--device", "cpu", *flags])
        assert stopped.value.code == 0
        return capsys.readouterr().out

    text = run()
    for fact in ("28,288,354", "4.5 G", "768 x 7 x 7", "MIT", "google/vit-base-patch16-224"):
        assert fact in text
    text = run("--model", "mask_rcnn_swin_t", "--size", "64x96")
    for fact in ("detect", "3 x 64 x 96", "rcnn with masks, 256 wide", "800x1333", "no published weights"):
        assert fact in text
    report = json.loads(run("--model", "swin_b", "--size", "384", "--window", "12", "--json"))
    twin = next(preset for preset in report["presets"] if preset["name"] == "swin_b_384")
    assert (report["parameters"], report["multiply_adds"]) == (twin["parameters"], twin["multiply_adds"])
    assert report["kernel"] == ops.kernel_name(torch.device("cpu"))
