"""A run that is stopped and resumed gives the files and the results of one that never stopped."""

import copy
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import randomise, stop_after, tiny_swin
from image_files import picture, write_images
from PIL import Image
from tiny_detectors import tiny_detector

import swinkit
from swinkit._errors import SwinkitError, UsageError
from swinkit._files import atomic_path
from swinkit.inference.streams import start
from swinkit.models import Preprocessing
from swinkit.models.heads.upernet import UperNet, UperNetConfig

JOURNAL = Path("t.csv.partial.jsonl")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(write_images(tmp_path, [f"in/{index:02}.png" for index in range(12)] + ["in/\udcff.png"]))
    Path("in/04.png").write_text("not an image")


@pytest.fixture
def model():
    return tiny_swin()


def images_run_by(model):
    counts = []
    model.register_forward_hook(lambda _, inputs, output: counts.append(len(inputs[0])))
    return counts


def take_files(folder):
    files = {str(path): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}
    shutil.rmtree(folder)
    return files


def segmenter():
    config = UperNetConfig(backbone=tiny_swin().config.headless(), num_classes=3, width=8, auxiliary_width=8)
    return randomise(UperNet(config)).eval()


def detector():
    model = tiny_detector(masks=True).eval()
    model.preprocessing = Preprocessing(size=(40, 56), resize=None)
    return model


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (tiny_swin, {"scores": True}),
        (segmenter, {"annotations": "r/a.json"}),
        (detector, {"annotations": "r/yolo", "format": "yolo", "min_score": 0.2}),
    ],
)
def test_each_task_resumes_to_the_same_files_and_results(make, options):
    model, images = make(), [f"in/0{index}.png" for index in range(2, 7)]
    options = {"csv": "r/t.csv", "out": "r/pictures", "batch_size": 2, "resume": True, **options}
    expected, files = list(swinkit.predict(model, images, **options)), take_files("r")
    stop_after(3, swinkit.predict, model, images, **options)
    assert not Path("r/t.csv").exists()
    killed = atomic_path(Path("r/pictures/06.png.png"))
    killed.__enter__().touch()
    assert list(swinkit.predict(model, images, **options)) == expected
    assert take_files("r") == files


def test_a_journal_that_is_cut_anywhere_resumes_exactly_and_repeats_at_most_one_batch(model):
    counts, options = images_run_by(model), {"csv": "t.csv", "batch_size": 3, "resume": True}
    expected, table = list(swinkit.predict(model, "in", **options)), Path("t.csv").read_bytes()
    Path("t.csv").unlink()
    stop_after(13, swinkit.predict, model, "in", **options)
    whole = JOURNAL.read_bytes()
    for size in [0, 5, len(whole) - 1, len(whole), *random.Random(0).sample(range(len(whole)), 8)]:
        JOURNAL.write_bytes(whole[:size])
        counts.clear()
        assert list(swinkit.predict(model, "in", **options)) == expected
        assert Path("t.csv").read_bytes() == table and not JOURNAL.exists()
        done = max(whole[:size].count(b"\n") - 1, 0)
        assert sum(counts) == (0 if done == 13 else sum(r.error is None for r in expected[done // 3 * 3 :]))


def test_damaged_lines_are_done_again(model):
    expected = list(swinkit.predict(model, "in", batch_size=2))
    stop_after(10, swinkit.predict, model, "in", csv="t.csv", batch_size=2)
    lines = JOURNAL.read_bytes().split(b"\n")
    lines[1], lines[4], lines[8] = b"\0" * 99, lines[4][:60], lines[8].replace(b'"index": ', b'"other": ')
    JOURNAL.write_bytes(b"\n".join(lines))
    assert list(swinkit.predict(model, "in", csv="t.csv", batch_size=2, resume=True)) == expected


def test_files_that_changed_came_or_went_since_the_stop_are_followed(model):
    stop_after(12, swinkit.predict, model, "in", csv="t.csv", batch_size=1)
    for seed, name in enumerate(["in/01.png", "in/04.png", "in/05b.png"]):
        Image.fromarray(picture(seed=seed)).save(name)
    Path("in/02.png").unlink()
    counts = images_run_by(model)
    resumed = list(swinkit.predict(model, "in", csv="t.csv", batch_size=1, resume=True))
    assert sum(counts) == 4 and resumed == list(swinkit.predict(model, "in", batch_size=1))


def test_a_failure_is_tried_again(model):
    Path("out/in/01.png.png/taken").mkdir(parents=True)
    stop_after(4, swinkit.predict, model, "in", out="out", overwrite=True, batch_size=2)
    shutil.rmtree("out/in/01.png.png")
    results = swinkit.predict(model, "in", out="out", resume=True, batch_size=2)
    assert [result.path for result in results if result.error] == ["in/04.png"]
    assert len(list(Path("out").rglob("*.*"))) == 12


def test_after_a_full_disk(model, full_disk, caplog):
    swinkit.embed(model, "in", out="whole.npz", batch_size=2)
    with caplog.at_level("INFO"), full_disk(2500), pytest.raises(SwinkitError, match=r"v\.npz.*File too large"):
        list(start(swinkit.embed, model, "in", out="v.npz", batch_size=2).results)
    assert "Continue with --resume" in caplog.text
    swinkit.embed(model, "in", out="v.npz", batch_size=2, resume=True)
    with np.load("whole.npz") as whole, np.load("v.npz") as resumed:
        assert all(np.array_equal(whole[name], resumed[name]) for name in ("paths", "vectors"))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_another_model_or_other_options_are_refused_and_nothing_is_lost(model, precision):
    options = {"csv": "t.csv", "precision": precision}
    stop_after(3, swinkit.predict, model, "in", **options)
    before, retrained, renamed = JOURNAL.read_bytes(), copy.deepcopy(model), copy.deepcopy(model)
    with torch.no_grad():
        retrained.head.weight[1, 1] += 1e-3
    renamed.labels = tuple("abcde")
    for other in retrained, renamed:
        with pytest.raises(UsageError, match="another model"):
            swinkit.predict(other, "in", resume=True, **options)
    for name, value in {"top_k": 2, "size": 24, "range": (0, 99), "precision": "fp16", "out": "pictures"}.items():
        with pytest.raises(UsageError, match=f"had .*{name}"):
            swinkit.predict(model, "in", resume=True, **options | {name: value})
    with pytest.raises(UsageError, match="unfinished run"):
        swinkit.predict(model, "in", **options)
    with pytest.raises(UsageError, match="Only files"):
        swinkit.predict(model, [picture(), "in"], resume=True, **options)
    assert JOURNAL.read_bytes() == before
    swinkit.save(model, "saved")
    assert len(list(swinkit.predict("saved", "in", resume=True, batch_size=1, **options))) == 13


def test_a_mistyped_folder_or_a_missing_disk_does_not_cost_the_results(model):
    paths, counts = [f"in/0{index}.png" for index in range(4)], images_run_by(model)
    stop_after(4, swinkit.predict, model, "in", csv="t.csv", batch_size=2)
    stop_after(4, swinkit.predict, model, paths, csv="u.csv", batch_size=2)
    with pytest.raises(UsageError, match=r"input folders \['in'\]"):
        swinkit.predict(model, "inn", csv="t.csv", resume=True)
    Path("in").rename("away")
    with pytest.raises(SwinkitError, match="None of the inputs"):
        swinkit.predict(model, paths, csv="u.csv", resume=True)
    Path("away").rename("in")
    counts.clear()
    assert not any(result.error for result in swinkit.predict(model, paths, csv="u.csv", resume=True))
    assert not counts and len(list(swinkit.predict(model, "in/", csv="t.csv", resume=True))) == 13


def test_overwrite_starts_again_and_a_finished_run_is_left_alone(model):
    stop_after(3, swinkit.predict, model, "in", csv="t.csv")
    assert len(next(swinkit.predict(model, "in", csv="t.csv", top_k=1, overwrite=True)).labels) == 1
    with pytest.raises(UsageError, match="nothing to resume"):
        swinkit.predict(model, "in", csv="t.csv", resume=True)
    with pytest.raises(UsageError, match="none is named"):
        swinkit.predict(model, "in", resume=True)


def test_two_runs_cannot_write_one_table(model):
    running = start(swinkit.predict, model, "in", csv="t.csv").results
    next(running)
    with pytest.raises(UsageError, match="Another run"):
        swinkit.predict(model, "in", csv="t.csv", resume=True)
    assert len(list(running)) == 12 and len(Path("t.csv").read_bytes().splitlines()) == 14
