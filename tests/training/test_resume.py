"""Stopping and resuming, with real processes and real signals."""

import errno
import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from safetensors import safe_open
from training_helpers import (
    EVERYTHING,
    assert_same_run,
    before_call,
    history_of,
    same,
    start_process,
    train_until_signal,
    weights_of,
    write_folders,
)

import swinkit
from swinkit import SwinkitError
from swinkit._errors import UsageError
from swinkit.tasks.classify.training import Training

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
STEPS, BATCHES = 6, 12  # in a run with EVERYTHING


@pytest.fixture(scope="module")
def options(pretrained):
    return EVERYTHING | {"model": pretrained, "device": "cpu", "workers": 0, "save_minutes": 0, "freeze": 0}


@pytest.fixture(scope="module")
def whole(data, options, tmp_path_factory):
    return swinkit.train(data, tmp_path_factory.mktemp("whole"), **options).out


def stopped(data, out, options, where, number, signal_number):
    process = start_process(train_until_signal, data, out, options, where, number, signal_number)
    process.join()
    return process.exitcode


def steps_saved(run):
    if not (run / "state.safetensors").exists():
        return 0
    with safe_open(run / "state.safetensors", "pt") as file:
        position = json.loads(file.metadata()["position"])
    return 3 * len(position["history"]) + position["tally"]["steps"]


@pytest.mark.slow
@posix
def test_a_run_killed_before_any_of_its_writes_resumes_exactly(data, options, whole, tmp_path, monkeypatch, no_report):
    """A file changes only by a rename, so these are all the states in which a kill can leave the folder."""
    renames = [before_call(monkeypatch, os, name, 0, None) for name in ("replace", "rename")]
    swinkit.train(data, tmp_path / "counted", **options)
    count, saved = sum(map(len, renames)), set()
    losses = before_call(monkeypatch, Training, "loss", 0, None)
    for number in range(1, count + 1):
        run = tmp_path / str(number)
        assert stopped(data, run, options, "rename", number, signal.SIGKILL) == -signal.SIGKILL
        for model in (run / "best", run / "last"):
            assert not model.exists() or swinkit.load(model).labels
        if (run / "metrics.jsonl").exists():
            assert history_of(run) == history_of(whole)[: len(history_of(run))]
        saved.add(steps := steps_saved(run))
        losses.clear()
        swinkit.train(data, run, resume=True, **options)
        assert len(losses) == BATCHES - 2 * steps
        assert_same_run(run, whole)
    assert saved == set(range(STEPS + 1))


@pytest.mark.slow
@posix
def test_a_run_with_workers_resumes_exactly_after_repeated_kills(data, options, whole, tmp_path):
    """Each attempt resumes while the orphaned workers of the previous one are still alive."""
    options = options | {"workers": 2, "resume": True}
    for where, number, steps in ("loss", 4, 1), ("predict", 2, 2), ("loss", 6, 4):
        assert stopped(data, tmp_path, options, where, number, signal.SIGKILL) == -signal.SIGKILL
        assert steps_saved(tmp_path) == steps
    swinkit.train(data, tmp_path, resume=True)
    assert_same_run(tmp_path, whole)
    assert (tmp_path / "report.html").stat().st_size > 10_000


@pytest.mark.slow
@posix
@pytest.mark.parametrize(
    ("name", "where", "number", "steps"),
    [("SIGINT", "loss", 3, 2), ("SIGTERM", "loss", 7, 4), ("SIGTERM", "predict", 1, 3)],
)
def test_a_signal_saves_the_step_in_progress(data, options, whole, tmp_path, no_report, name, where, number, steps):
    options = options | {"workers": 2, "save_minutes": 60}
    assert stopped(data, tmp_path, options, where, number, signal.Signals[name]) == 128 + signal.Signals[name]
    assert steps_saved(tmp_path) == steps
    swinkit.train(data, tmp_path, resume=True, workers=0)
    assert_same_run(tmp_path, whole)


@pytest.mark.slow
@posix
def test_two_processes_cannot_share_a_run(data, options, tmp_path):
    holder = start_process(train_until_signal, data, tmp_path, options, "loss", 3, signal.SIGSTOP)
    try:
        while holder.is_alive() and not steps_saved(tmp_path):
            time.sleep(0.05)
        for how in ("resume", "overwrite"):
            with pytest.raises(SwinkitError, match="in use by another"):
                swinkit.train(data, tmp_path, **options, **{how: True})
        assert steps_saved(tmp_path) == 1
    finally:
        holder.kill()
        holder.join()


@pytest.mark.parametrize("number", [8, 11, 14, 15])
def test_a_full_disk_leaves_the_last_good_state(data, options, whole, tmp_path, monkeypatch, no_report, number):
    def full():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before_call(monkeypatch, os, "fsync", number, full)
    with pytest.raises(SwinkitError, match=r"Could not write .*No space left"):
        swinkit.train(data, tmp_path, **options)
    assert steps_saved(tmp_path) > 0
    swinkit.train(data, tmp_path, resume=True)
    assert_same_run(tmp_path, whole)


@posix
def test_a_truncated_write_does_not_replace_the_saved_state(fit, tmp_path):
    import resource

    run = fit(freeze=0).out
    before, limits = (run / "state.safetensors").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))  # the model fits, and the state does not
    try:
        with pytest.raises(SwinkitError, match=r"Could not write .*state\.safetensors"):
            fit(out=run, resume=True, epochs=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (run / "state.safetensors").read_bytes() == before


def test_a_run_is_replaced_only_with_overwrite(fit, tmp_path):
    run = fit(epochs=2).out
    before = weights_of(run)
    (run / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match=r"--resume.*--overwrite"):
        fit(out=run)
    with pytest.raises(SwinkitError, match="does not exist"):
        fit(tmp_path / "typo", out=run, overwrite=True)
    with pytest.raises(UsageError, match="which this run needs"):
        fit(out=run, model=run, overwrite=True)
    assert same(weights_of(run), before)
    fit(out=run, overwrite=True)
    assert (len(history_of(run)), (run / "notes.txt").read_text()) == (1, "mine")


@pytest.mark.parametrize("name", ["config.toml", "best/photo.png", "Last/photo.png", "model.safetensors"])
def test_a_users_file_with_the_name_of_a_run_file_is_never_replaced(fit, tmp_path, name):
    mine = tmp_path / name
    mine.parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    for how in ({}, {"resume": True}, {"overwrite": True}):
        with pytest.raises(UsageError, match=r"holds no run, and its .* is in the way"):
            fit(out=tmp_path, **how)
    with pytest.raises(UsageError, match="is a file"):
        fit(out=mine)
    assert (mine.read_text(), len(list(tmp_path.iterdir()))) == ("mine", 1)


@pytest.mark.parametrize("how", ["resume", "overwrite"])
def test_resume_or_overwrite_allows_a_folder_with_unrelated_files(fit, tmp_path, how):
    (tmp_path / "job.log").write_text("mine")
    with pytest.raises(UsageError, match="not empty and holds no run"):
        fit(out=tmp_path)
    assert len(fit(out=tmp_path, **{how: True}).history) == 1
    assert (tmp_path / "job.log").read_text() == "mine"


def test_resuming_refuses_a_changed_seed_total_batch_or_data_set(fit, data, tmp_path):
    run = fit().out
    with pytest.raises(UsageError, match="started with seed 0"):
        fit(out=run, resume=True, seed=1)
    with pytest.raises(UsageError, match="takes 8 images a step, not 4"):
        fit(out=run, resume=True, batch_size=4)
    moved = shutil.copytree(data, tmp_path / "moved")
    assert len(fit(moved, out=run, resume=True, epochs=3, batch_size=4, accumulate=2, checkpointing=True).history) == 3
    with pytest.raises(UsageError, match="already past epoch 2"):
        fit(out=run, resume=True, epochs=2, batch_size=4)
    (moved / "train/red/0.png").rename(moved / "train/blue/new.png")
    with pytest.raises(SwinkitError, match="not those that"):
        swinkit.train(moved, run, resume=True)


def test_a_damaged_run_is_reported_and_keeps_its_weights(fit):
    run = fit().out
    state, before = run / "state.safetensors", weights_of(run, "best")
    state.write_bytes(state.read_bytes()[:-10])
    with pytest.raises(SwinkitError, match=r"state\.safetensors is damaged"):
        fit(out=run, resume=True)
    state.unlink()
    with pytest.raises(SwinkitError, match="has lost its state"):
        fit(out=run, resume=True)
    (run / "run.json").write_text('{"format_version": 3}')
    with pytest.raises(SwinkitError, match="newer swinkit"):
        fit(out=run, resume=True)
    assert same(weights_of(run, "best"), before)


def test_a_run_of_format_1_resumes(tmp_path, no_report):
    """The run was stopped in its second epoch. Never regenerate it."""
    run = shutil.copytree(Path(__file__).with_name("run_format_1"), tmp_path / "run")
    first = history_of(run)
    result = swinkit.train(write_folders(tmp_path / "data", all=(10, 7, 4)), run, resume=True)
    assert history_of(run)[:1] == first
    assert [line["step"] for line in result.history] == [3, 6]
    assert result.metrics["loss"] < first[0]["val_loss"]
