"""Made-up data and short runs for the tests of training."""

import itertools
import json
import multiprocessing
import os
import signal
import socket

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

import swinkit
from swinkit.data.splits.training import HoldOut, Memory, divide
from swinkit.models import Preprocessing, SwinConfig, build
from swinkit.tasks.classify.training import Training
from swinkit.training import report

CLASSES = ("blue", "green", "red")
# Options that turn on every source of randomness and every kind of state that a resumed run must restore.
EVERYTHING = {"epochs": 2, "batch_size": 4, "accumulate": 2, "optimizer": "muon", "ema": 0.9, "drop_path": 0.3}
EVERYTHING |= {"rand_augment": 9, "mixup": 0.8, "cutmix": 1, "erasing": 0.5, "schedule": "plateau", "plateau_epochs": 1}


def write_image(path, colours, rng, side=20):
    """Noise, brighter in the channels of the named colours."""
    pixels = rng.integers(0, 130, (side, side + 4, 3)) + 120 * np.isin(["red", "green", "blue"], colours)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path)


def write_folders(root, **splits):
    """`train=(10, 7, 4)` gives that many images of each of CLASSES. The split `all` lies in the root."""
    rng = np.random.default_rng(0)
    for split, counts in splits.items():
        for name, count in zip(CLASSES, counts, strict=False):
            for index in range(count):
                write_image(root / split.replace("all", "") / name / f"{index}.png", [name], rng)
    return root


def save_model(folder, model=None, labels=None):
    """Save a small model for tests to use as their pretrained one."""
    if model is None:
        torch.manual_seed(1)
        model = build(
            SwinConfig(width=8, depths=(1, 2), heads=(1, 2), window=(2, 2), image_size=(16, 16), num_classes=3)
        )
        torch.nn.init.normal_(model.head.weight)
    model.labels, model.preprocessing = labels, Preprocessing(size=model.config.image_size, resize=None)
    swinkit.save(model, folder)
    return folder


def weights_of(run, which="last"):
    return load_file(run / which / "model.safetensors")


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def history_of(run):
    """metrics.jsonl without its timings."""
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if "second" not in name} for line in lines]


def assert_same_run(run, expected):
    for which in ("best", "last"):
        assert same(weights_of(run, which), weights_of(expected, which))
    assert same(load_file(run / "state.safetensors"), load_file(expected / "state.safetensors"))
    assert history_of(run) == history_of(expected)
    assert not list(run.rglob(".swinkit-*"))


def before_call(monkeypatch, owner, name, number, action):
    """Run `action` just before call `number` of a function (0: never). The returned list gains an item per call."""
    original, calls = getattr(owner, name), []

    def counted(*args, **kwargs):
        calls.append(None)
        if len(calls) == number:
            action()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    return calls


def start_process(target, *args):
    """A real process, forked from a server that has done the slow imports once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [swinkit.train.__module__, Training.__module__, "accelerate", "pytest", "torch._dynamo", "torchvision"]
    )
    process = context.Process(target=target, args=args)
    process.start()
    return process


def train_until_signal(data, out, options, where, number, signal_number):
    """Train, and send a signal before call `number` of `where`: "loss", "predict" or "rename".

    SIGKILL goes to this process alone and orphans its workers. The others go to all of them, as from a terminal.
    """
    os.setpgrp()
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    calls = itertools.count(1)

    def patch(owner, name):
        original = getattr(owner, name)

        def counted(*args, **kwargs):
            if next(calls) == number:
                os.kill(os.getpid() if signal_number in (signal.SIGKILL, signal.SIGSTOP) else 0, signal_number)
            return original(*args, **kwargs)

        setattr(owner, name, counted)

    for owner, name in [(os, "replace"), (os, "rename")] if where == "rename" else [(Training, where)]:
        patch(owner, name)
    report.render = lambda *args: ""
    try:
        swinkit.train(data, out, **options)
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def train_as_rank(rank, address, *args):
    """One of two processes, with the environment that torchrun would give it."""
    os.environ.update(address, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", OMP_NUM_THREADS="1")
    train_until_signal(*args)


def loopback():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}


def training_splits(data, *, val_fraction=None, seed=0):
    """The splits of a run that starts from a model which has seen none of the images."""
    return divide(data, HoldOut(val_fraction, seed), Memory()).apply(data)
