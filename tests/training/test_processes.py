"""Several real processes over gloo on loopback."""

import os
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from training_helpers import assert_same_run, history_of, loopback, start_process, train_as_rank, write_folders

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's loopback interface, lo"),
]

RECIPE = {"epochs": 2, "augment": "none", "drop_path": 0, "lr": 1e-3, "freeze": 0, "clip": 0, "device": "cpu"}
# Irregular weights, so that no gradient of the new head's bias cancels to rounding noise, which Adam would amplify.
RECIPE |= {"class_weights": "green=1.37,red=2.91"}


def with_unreadable_files(root, images):
    write_folders(root, train=images, val=(3, 2, 2), test=(1,))
    for name in ("train/green/1.png", "val/blue/0.png"):
        (root / name).write_text(f"{name} is not an image")
    return root


def assert_match(two, one, images):
    for ours, theirs in zip(history_of(two), history_of(one), strict=True):
        assert (ours["images"], ours["val_images"]) == (images, 6)
        assert ours.pop("interval") == pytest.approx(theirs.pop("interval"))
        assert ours == pytest.approx(theirs, rel=1e-5)
    # Compare Adam's moments too: a wrongly scaled gradient shows in them, but not in the weights.
    ours, theirs = load_file(two / "state.safetensors"), load_file(one / "state.safetensors")
    for name in theirs:
        if "qkv.bias" not in name:  # the key bias's gradient is only rounding noise, which Adam amplifies
            torch.testing.assert_close(ours[name], theirs[name], rtol=0, atol=1e-3 * theirs[name].abs().max(), msg=name)


def run_two(data, outs, options, signal_at=0):
    """Train in two processes and return their exit statuses. The second gets SIGTERM before batch `signal_at`."""
    address = loopback()
    processes = [
        start_process(train_as_rank, rank, address, data, out, options, "loss", rank * signal_at, signal.SIGTERM)
        for rank, out in enumerate(outs)
    ]
    for process in processes:
        process.join(120)
        process.kill()
    return [process.exitcode for process in processes]


def test_torchrun_matches_one_process(fit, pretrained, tmp_path):
    data, address = with_unreadable_files(tmp_path / "data", (10, 7, 5)), loopback()
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launcher += [f"--master-port={address['MASTER_PORT']}", "-m", "swinkit", "train", data, "--checkpointing"]
    flags = RECIPE | {"out": tmp_path / "two", "model": pretrained, "batch_size": 2, "accumulate": 2}
    command = [sys.executable, *launcher, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
    done = subprocess.run(command, env=os.environ | address, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Best: epoch") == done.stderr.count("green/1.png") == 1
    assert_match(tmp_path / "two", fit(data, batch_size=8, **RECIPE).out, images=21)


def test_a_process_may_have_no_images_in_a_batch(fit, pretrained, tmp_path):
    data = with_unreadable_files(tmp_path / "data", (3, 2, 2))
    options = RECIPE | {"model": pretrained, "batch_size": 1, "accumulate": 3, "checkpointing": True}
    assert run_two(data, [tmp_path / "two"] * 2, options) == [0, 0]
    assert_match(tmp_path / "two", fit(data, batch_size=6, **RECIPE).out, images=6)


def test_a_signal_to_one_process_stops_both_and_they_resume(data, pretrained, tmp_path):
    """The second process gets a run folder that never exists, as on a machine with no shared disk."""
    options = {"model": pretrained, "epochs": 2, "batch_size": 4, "mixup": 1, "device": "cpu", "resume": True}
    whole, cut, elsewhere = tmp_path / "whole", tmp_path / "cut", tmp_path / "elsewhere"
    assert run_two(data, [whole, elsewhere], options) == [0, 0]
    assert run_two(data, [cut, elsewhere], options, signal_at=5) == [143, 143]
    assert len(history_of(cut)) == 1
    assert run_two(data, [cut, elsewhere], options) == [0, 0]
    assert_same_run(cut, whole)
    assert not elsewhere.exists()
