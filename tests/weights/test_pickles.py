"""Training checkpoints open, and nothing in them runs."""

import argparse
import collections
import os
import pickle
import random
from pathlib import Path

import numpy as np
import peer_models as peers
import pytest
import torch
from helpers import tiny_swin
from peer_models import assert_same_logits, images, saved
from safetensors.torch import save

import swinkit
from swinkit import SwinkitError
from swinkit.weights import pickles


class History:
    def __init__(self):
        self.values, self.reducers = np.arange(5.0), {"mean": np.mean}


class Node(dict):
    pass


class Call:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}])
def test_a_training_checkpoint_opens(tmp_path, options):
    model = tiny_swin()
    optimiser = torch.optim.AdamW(model.parameters())
    model(images(32)).sum().backward()
    optimiser.step()
    record = {
        "args": argparse.Namespace(data=Path("x"), dtype=torch.float16, tags={"a"}, recent=collections.deque([1])),
        "message_hub": collections.defaultdict(list, loss=History(), best=np.float64(0.5)),
        "config": Node(MODEL=Node(NAME="swin")),
        "optimizer": optimiser.state_dict(),
        "rng": (torch.get_rng_state(), np.random.get_state(), random.getstate()),
        "state": Node(model_state_dict=dict(model.named_parameters())),
    }
    torch.save(record, tmp_path / "a.pth", **options)
    assert_same_logits(swinkit.load(tmp_path / "a.pth"), model, images(32))


@pytest.mark.parametrize("make", [lambda: peers.timm_swin(2), peers.transformers_swin, tiny_swin])
def test_a_module_that_was_pickled_whole_opens(tmp_path, make):
    peer = make()
    assert_same_logits(swinkit.load(saved(peer, tmp_path / "a.pt")), peer, images(64))


@pytest.mark.parametrize("other", ["model_ema", "ema", "projector"])
@pytest.mark.parametrize("nested", [True, False])
def test_the_choice_between_two_sets_of_weights_is_told(tmp_path, caplog, other, nested):
    model = tiny_swin()
    rival = torch.optim.swa_utils.AveragedModel(tiny_swin()) if "ema" in other else torch.nn.Linear(2, 2)
    parts = torch.nn.ModuleDict({other: rival, "model": model})
    record = {name: part.state_dict() for name, part in parts.items()} if nested else parts.state_dict()
    assert_same_logits(swinkit.load(saved(record, tmp_path / "a.pth")), model, images(32))
    assert f"ook model, and left {other}." in caplog.text


@pytest.mark.parametrize("zipped", [True, False])
def test_no_code_runs(tmp_path, zipped):
    marker = tmp_path / "ran"
    inner = pickle.dumps(Call(os.mkdir, str(marker)))
    calls = [
        Call(os.mkdir, str(marker)),
        Call(exec, f"open({str(marker)!r}, 'w')"),
        Call(pickle.loads, inner),
        Call(torch.storage._load_from_bytes, inner),
        Call(torch._tensor._rebuild_from_type_v2, os.mkdir, torch.Tensor, (str(marker),), {}),
    ]
    model = tiny_swin()
    torch.save({"calls": calls, "model": model.state_dict()}, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
    assert_same_logits(swinkit.load(tmp_path / "a.pth"), model, images(32))
    (tmp_path / "b.pth").write_bytes(inner)
    with pytest.raises(SwinkitError, match="not a PyTorch"):
        swinkit.load(tmp_path / "b.pth")
    assert not marker.exists()
    pickle.loads(inner)
    assert marker.exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused(tmp_path):
    torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(tmp_path / "a.pt")
    with pytest.raises(SwinkitError, match="TorchScript"):
        swinkit.load(tmp_path / "a.pt")


def test_damaged_files_are_named(tmp_path):
    state = tiny_swin().state_dict()
    cases = [
        (b"", "not a PyTorch"),
        (b"<!DOCTYPE html><title>Sign in</title>", "not a PyTorch"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (saved(state, tmp_path / "a.pth").read_bytes()[:-200], "cut off"),
        (save(state)[:-200], "cut off"),
        (saved([1, "a"], tmp_path / "a.pth").read_bytes(), "no named tensors"),
    ]
    for content, message in cases:
        (tmp_path / "a.pth").write_bytes(content)
        with pytest.raises(SwinkitError, match=f"a.pth.*{message}"):
            swinkit.load(tmp_path / "a.pth")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_of_any_type_beside_the_weights_are_harmless(tmp_path, zipped):
    state = {"weight": torch.rand(2, 3), "counts": torch.tensor([1, 65535], dtype=torch.uint16)[1:]}
    others = [torch.zeros(2, dtype=dtype) for dtype in (torch.uint32, torch.float8_e4m3fn, torch.complex64)]
    others += [torch.eye(2).to_sparse(), torch.empty(2, device="meta")]
    torch.save({"model": state, "others": others}, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
    found, _ = pickles.read(tmp_path / "a.pth")
    assert torch.equal(found["weight"], state["weight"])
    assert (found["counts"].dtype, found["counts"].tolist()) == (torch.uint16, [65535])
