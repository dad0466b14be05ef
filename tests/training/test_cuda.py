import signal

import pytest
import torch
from safetensors.torch import load_file
from training_helpers import EVERYTHING, before_call, history_of, save_model

from swinkit import SwinkitError
from swinkit.models import SwinConfig, build
from swinkit.tasks.classify.training import Training
from swinkit.tasks.options import read_config

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(scope="module")
def on_gpu(tmp_path_factory):
    """Heads of width 32 and windows of 7, as in the published models."""
    torch.manual_seed(0)
    model = build(SwinConfig(width=32, depths=(2,), heads=(1,), window=(7,), image_size=(56, 56)))
    return {"model": save_model(tmp_path_factory.mktemp("model"), model), "device": "cuda"}


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_learns_in_mixed_precision(fit, on_gpu, precision):
    result = fit(**on_gpu, precision=precision, epochs=8, lr=2e-3, workers=2)
    default = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    assert read_config(result.out / "config.toml").precision == (precision or default)
    assert result.metrics["top1"] == 1
    assert result.history[-1]["loss"] < 0.8
    assert all(tensor.dtype == torch.float32 for tensor in load_file(result.out / "state.safetensors").values())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_resumes(fit, on_gpu, tmp_path, monkeypatch, precision):
    """A GPU adds in no fixed order, so the runs are close and not identical."""
    options = EVERYTHING | on_gpu | {"precision": precision, "checkpointing": True, "head_lr": 0.01}
    whole = fit(**options).out
    losses = before_call(monkeypatch, Training, "loss", 7, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        fit(out=tmp_path / "cut", **options)
    fit(out=tmp_path / "cut", resume=True, **options)
    assert len(losses) == 12
    for ours, theirs in zip(history_of(tmp_path / "cut"), history_of(whole), strict=True):
        assert ours["skipped_steps"] == theirs["skipped_steps"]
        assert (ours["loss"], ours["val_loss"]) == pytest.approx((theirs["loss"], theirs["val_loss"]), rel=5e-3)


def test_distils_and_resumes_on_the_cpu(fit, on_gpu):
    run = fit(**on_gpu, teacher=fit(**on_gpu).out, class_weights="balanced").out
    assert len(fit(model=on_gpu["model"], out=run, resume=True, epochs=2, device="cpu", precision="fp32").history) == 2


def test_running_out_of_memory_names_the_options_that_help(fit, on_gpu, monkeypatch):
    before_call(monkeypatch, Training, "loss", 1, lambda: torch.empty(2**42, device="cuda"))
    with pytest.raises(SwinkitError, match=r"Out of memory.*--checkpointing"):
        fit(**on_gpu)
