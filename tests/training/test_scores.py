"""Whole runs: what is scored, which epoch is kept, and what is found before the first one."""

import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import tiny_swin
from mask_files import write_scenes
from PIL import Image
from shapes import write_coco
from training_helpers import before_call, history_of, same, weights_of, write_folders, write_image

import swinkit
from swinkit import SwinkitError
from swinkit._errors import UsageError
from swinkit.tasks.classify.training import Training
from swinkit.tasks.options import read_config
from swinkit.training import preflight
from swinkit.training.loop import Loop


def held_out(run):
    return set(json.loads((run / "held_out.json").read_text())["sizes"])


def add_images(data, count):
    rng = np.random.default_rng(1)
    for index in range(count):
        write_image(data / ("blue", "green")[index % 2] / f"new{index}.png", [], rng)


@pytest.mark.parametrize("start", ["run", "copy", "object", "weights", "released run"])
def test_a_run_inherits_the_split_of_the_model_that_it_starts_from(fit, tmp_path, start):
    data = write_folders(tmp_path / "data", all=(10, 10))
    first = fit(data).out
    model = {"object": swinkit.load(first), "weights": first / "best/model.safetensors"}.get(start, first)
    if start == "copy":
        model = swinkit.convert(first, tmp_path / "copy", to="swinkit")
    if start == "released run":
        config = json.loads((first / "best/config.json").read_text())
        del config["image_record"]
        (first / "best/config.json").write_text(json.dumps(config))
    add_images(data, 10)
    second = fit(data, model=model, seed=1).out
    assert {name for name in held_out(second) if "new" not in name} == held_out(first)
    assert swinkit.evaluate(swinkit.load(second), data)["images"] == len(held_out(second))
    assert len(held_out(second)) == (4 if start == "released run" else 6)  # it cannot tell which images are new


@pytest.mark.slow
def test_an_exported_model_is_scored_on_what_its_run_held_out(fit, tmp_path):
    data = write_folders(tmp_path / "data", all=(10, 10))
    swinkit.export(fit(data).out, tmp_path / "model.onnx", size=16)
    assert swinkit.evaluate(tmp_path / "model.onnx", data)["images"] == 4


@pytest.mark.parametrize("task", ["segment", "detect"])
def test_copies_in_a_dense_task_are_not_trained_on_and_scores_have_intervals(fit, tmp_path, task):
    if task == "segment":
        data, pair = write_scenes(tmp_path / "data", values=(0, 1, 2)), ("images/val/0.png", "images/train/0.png")
    else:
        data, pair = write_coco(tmp_path / "data", masks=False, train=6, val=3), ("val/val0.png", "train/train0.png")
    shutil.copy(*(data / name for name in pair))
    result = fit(data, model=tiny_swin(), size=32, head_width=8)
    again, metric = swinkit.evaluate(result.out, data), next(iter(result.metrics))
    assert (len(swinkit.load(result.out).image_record.trained), again["images"]) == (5 * 6, 3)
    assert again["intervals"][metric] == pytest.approx(result.intervals[metric], abs=1e-3)
    assert result.intervals[metric][0] <= result.metrics[metric] < result.intervals[metric][1]


def test_a_run_with_nothing_to_hold_out_trains_and_gives_no_score(data, pretrained, tmp_path, caplog):
    first = swinkit.train(data, tmp_path / "a", model=pretrained, epochs=1)
    second = swinkit.train(data / "train", tmp_path / "b", model=first.out, epochs=2)
    assert (second.metrics, second.best_epoch, second.history[0]["images"]) == ({}, 2, 21)
    assert "no validation score" in caplog.text and "There are none" in (second.out / "report.html").read_text()
    assert [run["val"] for run in swinkit.compare([first.out, second.out])["runs"]] == [first.metrics["top1"], None]
    with pytest.raises(UsageError, match="need a validation score"):
        swinkit.train(data / "train", tmp_path / "c", model=first.out, patience=1)


def test_a_run_resumes_on_its_own_split_without_its_starting_model(fit, tmp_path):
    data = write_folders(tmp_path / "data", all=(10, 10))
    first = fit(data).out
    add_images(data, 10)
    second = fit(data, model=first, seed=1)
    record = swinkit.load(second.out).image_record
    shutil.rmtree(first)
    resumed = swinkit.train(data, second.out, resume=True, epochs=2)
    assert [line["images"] for line in resumed.history] == [24, 24]
    assert swinkit.load(second.out).image_record == record


def test_a_released_run_resumes_on_its_split_even_with_copies(tmp_path, no_report):
    run = shutil.copytree(Path(__file__).with_name("run_format_1"), tmp_path / "run")
    data = write_folders(tmp_path / "data", all=(10, 7, 4))
    shutil.copy(data / "blue/2.png", data / "blue/0.png")
    for epochs in 2, 3:
        assert {line["val_images"] for line in swinkit.train(data, run, resume=True, epochs=epochs).history} == {4}
    assert swinkit.evaluate(run, data)["images"] == 3


def test_folds_override_the_fraction_in_a_runs_config(fit, tmp_path):
    data = write_folders(tmp_path / "data", all=(6, 6))
    config = fit(data).out / "config.toml"
    folds = [held_out(fit(data, config=config, folds=2, fold=fold).out) for fold in (0, 1)]
    assert (len(folds[0]), len(folds[0] | folds[1])) == (6, 12)


@pytest.mark.parametrize(("scores", "best"), [([0.5, 0.7, 0.6], 3), ([0.5, 0.9, 0.6], 2), ([0.9, 0.8, 0.8, 0.6], 1)])
def test_best_is_the_last_epoch_unless_another_beats_it_by_more_than_the_noise(fit, monkeypatch, scores, best):
    score, scripted, weights = Training.score, iter(scores), []

    def with_scripted_top1(self, split, predictions):
        evaluation = score(self, split, predictions)
        top1 = evaluation.metrics["top1"] = next(scripted, 0)
        return evaluation._replace(intervals=lambda names: {"top1": [top1 - 0.15, top1 + 0.15]})

    monkeypatch.setattr(Training, "score", with_scripted_top1)
    for epochs in range(1, len(scores) + 1):  # resuming each time, so the top epoch must outlast that too
        result = fit(out=result.out if weights else None, epochs=epochs, resume=True)  # noqa: F821
        weights.append(weights_of(result.out))
    assert result.best_epoch == best and same(weights_of(result.out, "best"), weights[best - 1])


def test_eval_mentions_the_test_split_that_it_did_not_score(fit, tmp_path, caplog):
    caplog.set_level(logging.INFO, "swinkit")
    data = write_folders(tmp_path / "data", train=(3, 3), val=(1, 1), test=(2, 1))
    result = fit(data)
    swinkit.evaluate(result.out, data)
    assert "The test split, of 3 images, is not scored" in caplog.text
    assert json.loads((result.out / "test.json").read_text())["intervals"] == result.test_intervals


def test_an_unreadable_split_is_found_before_the_first_epoch(fit, tmp_path, monkeypatch, caplog):
    data, warned = write_folders(tmp_path / "data", train=(3, 3), val=(1, 1), test=(1, 1)), []
    for path in data.glob("test/*/*"):
        path.write_bytes(path.read_bytes()[:60])
    before_call(monkeypatch, Loop, "train", 1, lambda: warned.append("no test score" in caplog.text))
    result = fit(data)
    assert warned == [True] and result.test_metrics == {} and (result.out / "report.html").exists()
    for path in data.glob("val/*/*"):
        path.write_bytes(b"")
    with pytest.raises(SwinkitError, match=r"No image of the val split can be read.*0\.png"):
        fit(data, out=tmp_path / "never")
    assert not (tmp_path / "never").exists()


def test_a_trained_run_gets_its_report_whatever_fails_at_the_end(pretrained, tmp_path, monkeypatch, caplog):
    data = write_folders(tmp_path / "data", train=(3, 3), val=(1, 1), test=(1, 1))
    before_call(monkeypatch, Training, "predict", 2, lambda: np.empty(2**60, np.uint8))
    monkeypatch.setattr("swinkit.tasks.classify.training.sections", lambda *args: 1 / 0)
    with pytest.raises(SwinkitError, match="Out of memory"):
        swinkit.train(data, tmp_path / "run", model=pretrained, epochs=1)
    assert "95% interval" in (tmp_path / "run/report.html").read_text() and "ZeroDivisionError" in caplog.text


def test_a_disk_or_a_memory_that_is_too_small_is_found_at_once(fit, monkeypatch, tmp_path):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(preflight.shutil, "disk_usage", lambda path: usage._replace(free=1000))
    with pytest.raises(SwinkitError, match="needs at least"):
        fit()
    monkeypatch.setattr("swinkit.weights.memory.physical_memory", lambda: 10**10)
    scenes = write_scenes(tmp_path / "scenes", values=(0, 1, 2))
    with pytest.raises(
        UsageError, match=r"width 16,384 has [\d,]+ parameters, which do not fit in this machine's 10 GB"
    ):
        fit(scenes, head_width=16_384)
    with pytest.raises(UsageError, match="head_width is at most 16384, not 25600"):
        fit(scenes, head_width=25_600)


def test_more_accumulation_than_images_is_one_step(fit):
    assert [(line["step"], line["images"]) for line in history_of(fit(accumulate=10**9).out)] == [(1, 21)]


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "test.json"])
@pytest.mark.parametrize("content", ["[" * 100_000, '{"epoch": 1, "format_version": 2}', "7"])
def test_a_damaged_file_of_a_run_is_named(tmp_path, name, content):
    run = shutil.copytree(Path(__file__).with_name("run_format_1"), tmp_path / "run")
    (run / name).write_text(content)
    with pytest.raises(SwinkitError, match=f"{name} is damaged"):
        swinkit.compare(run)


def test_giving_lr_keeps_the_high_rate_of_a_new_head_on_frozen_stages(fit):
    default, given = (read_config(fit(**options).out / "config.toml") for options in ({}, {"lr": 1e-5}))
    assert given.head_lr == default.head_lr > 50 * given.lr


@pytest.mark.slow
def test_a_script_with_no_main_guard_trains_with_spawned_workers(data, pretrained, tmp_path):
    (tmp_path / "script.py").write_text(
        f"""
import multiprocessing, numpy, swinkit
multiprocessing.set_start_method("spawn")
class Mine:
    def __len__(self): return 6
    def __getitem__(self, index): return numpy.full((8, 8), index, "u1"), index % 2
for name, data in ("a", {str(data)!r}), ("b", Mine()):
    swinkit.train(data, name, model={str(pretrained)!r}, epochs=1, workers=1, device="cpu")
"""
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Best: epoch") == 2 and done.stderr.count("read in the main process") == 1


def test_resuming_notices_masks_that_moved_but_kept_their_areas(fit, tmp_path):
    data = write_scenes(tmp_path / "data", values=(0, 1, 2))
    run, mask = fit(data, model=tiny_swin(), size=32, head_width=8).out, data / "masks/train/0.png"
    Image.open(mask).save(mask, compress_level=0)
    swinkit.train(data, run, resume=True)
    Image.open(mask).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(mask)
    with pytest.raises(SwinkitError, match="not those that"):
        swinkit.train(data, run, resume=True)


@pytest.mark.parametrize(("name", "message"), [("config.toml", "is cut off"), ("last/config.json", "has lost its")])
def test_a_run_does_not_resume_on_guessed_options(tmp_path, name, message):
    run = shutil.copytree(Path(__file__).with_name("run_format_1"), tmp_path / "run")
    if name == "config.toml":
        (run / name).write_text((run / name).read_text().partition("# Validation")[0])
    else:
        (run / name).unlink()
    with pytest.raises(SwinkitError, match=message):
        swinkit.train(tmp_path, run, resume=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 256}, "window is 256, but"),
        ({"mixup": 1e-320}, "at least 1e-6"),
        ({"workers": 10**6}, "at most 256"),
    ],
)
def test_an_option_that_would_stall_or_crash_is_refused(fit, options, message):
    with pytest.raises(UsageError, match=message):
        fit(**options)


def test_a_folder_that_cannot_be_written_is_named(fit, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    for name in "loop", "x" * 300:
        with pytest.raises(SwinkitError, match=f"Could not write .*{name}"):
            fit(out=tmp_path / name, overwrite=True)
