import shutil
import signal

import pytest
import torch
from mask_files import write_scenes
from safetensors.torch import load_file
from shapes import write_coco
from training_helpers import EVERYTHING, before_call, history_of, save_model, weights_of

import swinkit
from swinkit import SwinkitError
from swinkit.models import SwinConfig, build
from swinkit.models.heads import heads_for
from swinkit.ops import gpu
from swinkit.tasks.classify.training import Training
from swinkit.tasks.options import read_config
from swinkit.training import graphs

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


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_cuda_graphs_change_nothing(fit, on_gpu, monkeypatch, precision):
    """21 images in steps of 4 and 3, so two graphs take turns."""
    options = EVERYTHING | on_gpu | {"accumulate": 1, "epochs": 3, "optimizer": "adamw", "precision": precision}
    replays = before_call(monkeypatch, torch.cuda.CUDAGraph, "replay", 0, None)
    monkeypatch.setattr(gpu, "REQUESTED", "triton")
    monkeypatch.setattr(graphs, "MAX_MEMORY", 1)
    graphed = fit(**options).out
    monkeypatch.setattr(graphs, "MAX_MEMORY", 0)
    plain = fit(**options).out
    assert len(replays) == 16
    torch.testing.assert_close(weights_of(graphed), weights_of(plain), atol=1e-5, rtol=1e-4)


def write_task(task, root, photos):
    """Made-up data, and the score that shows whether a run learnt it."""
    if task == "segment":
        return write_scenes(root, values=(0, 1, 2), shape=(64, 96), train=16, val=4), "miou"
    if task == "detect":
        return write_coco(root, train=16, val=4), "box_ap50"
    shutil.copytree(photos / "train", root / "photos")
    if task == "classify":
        return root / "photos", "top1"
    files = sorted(root.rglob("*.png"))
    rows = [f"{file.relative_to(root)},{len(file.parent.name) + index / 1000}" for index, file in enumerate(files)]
    (root / "labels.csv").write_text("\n".join(["image,letters", *rows]))
    return root, "r2"


@pytest.mark.parametrize("path", ["sdpa", "triton"])
@pytest.mark.parametrize(
    ("task", "head"),
    [("classify", None), ("regress", None), ("segment", None), *(("detect", head) for head in heads_for("detect"))],
)
def test_each_task_trains_resumes_evaluates_and_predicts(task, head, path, data, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "REQUESTED", path)
    folder, metric = write_task(task, tmp_path / "data", data)
    torch.manual_seed(0)
    config = SwinConfig(width=32, depths=(2, 1, 1), heads=(1, 2, 4), window=(7,) * 3, image_size=(64, 64))
    options = {"model": save_model(tmp_path / "start", build(config)), "task": task, "head": head, "size": 64}
    options |= {"device": "cuda", "precision": "bf16", "workers": 2, "batch_size": 4, "lr": 1e-3}
    swinkit.train(folder, tmp_path / "run", epochs=2, **options)
    run = swinkit.train(folder, tmp_path / "run", epochs=20, resume=True, **options)
    assert len(run.history) == 20 and not any(line["skipped_steps"] for line in run.history)
    assert run.history[-1]["loss"] < 0.8 * run.history[0]["loss"]

    on_cpu = swinkit.evaluate(run.out, folder, device="cpu")[metric]
    assert on_cpu > 0.1
    for precision, limit in (("fp32", 0.02), ("bf16", 0.1)):
        assert swinkit.evaluate(run.out, folder, device="cuda", precision=precision)[metric] == pytest.approx(
            on_cpu, abs=limit
        )
    photos = sorted(data.rglob("*.png"))[:3]
    for model, precision in (
        (run.out, "bf16"),
        (run.out, "fp16"),
        (swinkit.optimize(run.out, "bf16", device="cuda"), None),
    ):
        results = list(swinkit.predict(model, photos, device="cuda", precision=precision, batch_size=1))
        assert [result.error for result in results] == [None] * 3


def test_embeds_and_explains_as_on_the_cpu(on_gpu, data):
    photos = sorted(data.rglob("*.png"))[:3]
    for verb, field in ((swinkit.embed, "vector"), (swinkit.explain, "heat_map")):
        ours, wanted = (
            torch.stack(
                [torch.as_tensor(getattr(result, field)) for result in verb(on_gpu["model"], photos, device=name)]
            )
            for name in ("cuda", "cpu")
        )
        torch.testing.assert_close(ours, wanted, atol=5e-3, rtol=5e-3)
