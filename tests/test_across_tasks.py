"""What the verbs do when the data, the model and the options belong to different tasks."""

import json
import logging
from dataclasses import replace

import pytest
import torch
from helpers import tiny_swin
from mask_files import NAMES, write_scenes
from shapes import write_coco
from tiny_detectors import tiny_detector
from training_helpers import CLASSES, write_folders

import swinkit
from swinkit.cli import main
from swinkit.models import Preprocessing
from swinkit.models.heads.upernet import UperNet, UperNetConfig
from swinkit.training import report

TASKS = ("classify", "segment", "detect")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """For each task, data in `data/TASK` and a model of its classes in `TASK`."""
    root = tmp_path_factory.mktemp("tasks")
    write_folders(root / "data/classify", train=(2, 2, 2), val=(1, 1, 1))
    write_scenes(root / "data/segment", values=(0, 1, 2))
    write_coco(root / "data/detect", train=4, val=2)
    torch.manual_seed(0)
    segmenter = UperNet(UperNetConfig(backbone=tiny_swin().config.headless(), num_classes=3, width=8))
    models = (tiny_swin(num_classes=3), segmenter, tiny_detector(masks=True, num_classes=3))
    for task, model in zip(TASKS, models, strict=True):
        model.labels = NAMES if task == "segment" else CLASSES
        model.preprocessing = Preprocessing(size=(32, 32), resize=None)
        swinkit.save(model, root / task)
    return root


@pytest.mark.parametrize("task", TASKS)
def test_check_infers_the_task_from_the_layout_and_writes_pictures(root, task, tmp_path):
    assert swinkit.check(root / "data" / task, out=tmp_path / "seen")["task"] == task
    assert len(list((tmp_path / "seen").rglob("*.*"))) >= 2
    with pytest.raises(swinkit.SwinkitError, match="already exists"):
        swinkit.check(root / "data" / task, out=tmp_path / "seen")


def test_data_with_masks_and_boxes_needs_a_task(tmp_path):
    data = write_scenes(write_coco(tmp_path, train=2, val=2), values=(0, 1, 2))
    with pytest.raises(swinkit.SwinkitError, match="--task"):
        swinkit.check(data)
    assert [swinkit.check(data, task=task)["task"] for task in TASKS[1:]] == list(TASKS[1:])


@pytest.mark.parametrize(("task", "key"), [("classify", "top1"), ("segment", "miou"), ("detect", "box_ap")])
def test_eval_prints_the_same_scores_as_text_and_as_json(root, task, key, capsys):
    outputs = []
    for flags in (["--json"], []):
        with pytest.raises(SystemExit) as stop:
            main(["eval", str(root / "data" / task), "--model", str(root / task), *flags])
        assert stop.value.code == 0
        outputs.append(capsys.readouterr().out)
    figures = json.loads(outputs[0])
    assert all(name in outputs[1] for name in figures["per_class"])
    assert any(form.format(figures[key]) in outputs[1] for form in ("{:.1%}", "{:.3f}", "{:.4f}"))


@pytest.mark.parametrize(
    ("task", "option", "value"), [("classify", "tile", 64), ("segment", "min_score", 0.5), ("detect", "top_k", 2)]
)
def test_another_tasks_option_is_refused(root, task, option, value):
    with pytest.raises(swinkit.SwinkitError, match=option.replace("_", ".")):
        list(swinkit.predict(root / task, root / "data/classify/val", **{option: value}))


@pytest.mark.parametrize("task", TASKS[1:])
def test_a_dense_model_embeds_with_its_backbone(root, task):
    photo, model = next((root / "data/classify/val").rglob("*.*")), swinkit.load(root / task)
    backbone = model.backbone
    backbone.preprocessing = replace(backbone.preprocessing, mean=model.preprocessing.mean, std=model.preprocessing.std)
    (found,), (expected,) = (swinkit.embed(each, photo) for each in (root / task, backbone))
    assert found.vector.shape == (backbone.feature_channels[-1],) and (found.vector == expected.vector).all()


@pytest.mark.parametrize(("source", "task"), [("segment", "classify"), ("detect", "segment"), ("segment", "detect")])
def test_training_from_another_tasks_model_takes_its_backbone(root, source, task, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(report, "render", lambda *args: "")
    with caplog.at_level(logging.WARNING, "swinkit"):
        run = swinkit.train(root / "data" / task, tmp_path / "run", model=root / source, epochs=1, tune="head", size=32)
    assert f"made to {source}, so only its backbone is used" in caplog.text
    trained, key = swinkit.load(run.out), "stages.1.blocks.0.attn.qkv.weight"
    assert trained.task == task
    before = swinkit.load(root / source).backbone.state_dict()[key]
    assert torch.equal(getattr(trained, "backbone", trained).state_dict()[key], before)
