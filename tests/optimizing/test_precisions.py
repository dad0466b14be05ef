"""Which precision runs, and `precision` in the verbs and on the command line."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import tiny_swin
from image_files import picture, write_images

import swinkit
from swinkit.cli import main
from swinkit.ops import cpu
from swinkit.ops.cpu import builds
from swinkit.ops.cpu.builds import Feature
from swinkit.optimizing import describe_precisions, plan_for

CPU = torch.device("cpu")


@pytest.fixture
def pretend(monkeypatch):
    def pretend(build, features=Feature(0)):  # noqa: B008
        monkeypatch.setattr(cpu, "active_kernel", lambda: build and SimpleNamespace(name=build))
        monkeypatch.setattr(builds, "cpu_features", lambda: features)

    return pretend


@pytest.mark.parametrize(
    ("build", "asked", "runs", "packed"),
    [
        ("avx2", "bf16", "fp32", True),
        ("avx512_vnni", "bf16", "fp32", True),
        ("avx512_bf16", "BF16", "bf16", True),
        ("amx", "bf16", "bf16", True),
        ("neon_dot", "int8", "int8", True),
        ("neon_dot", "fp32", "fp32", False),
        ("portable", "int8", "fp32", False),
        (None, "fp32", "fp32", False),
    ],
)
def test_a_precision_that_is_no_faster_gives_way_with_a_notice(pretend, build, asked, runs, packed):
    pretend(build)
    plan = plan_for(asked, "cpu")
    assert (plan.precision, plan.kernel is not None) == (runs, packed)
    assert (plan.notice is None) == (runs == asked.lower())
    assert describe_precisions(CPU)[asked.lower()]["runs"] == runs


def test_bf16_runs_on_torch_if_the_build_lacks_the_cpus_instructions(pretend):
    model, x, seen = tiny_swin(), torch.randn(1, 3, 32, 32), []
    model.head.register_forward_hook(lambda *call: seen.append(call[2].dtype))
    pretend("avx512_bf16", Feature.AMX_BF16)
    logits = swinkit.optimize(model, "bf16")(x)
    assert seen == [torch.bfloat16]
    torch.testing.assert_close(logits, model(x), atol=0.1, rtol=0)


def test_int8_without_the_kernel_says_how_to_get_it(pretend):
    pretend(None)
    with pytest.raises(swinkit.SwinkitError, match="GCC or Clang"):
        swinkit.predict(tiny_swin(), picture(), precision="int8")
    assert swinkit.info(device="cpu")["precisions"]["int8"] is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: swinkit.optimize(tiny_swin(), "int4"), "one of fp32, bf16, int8, not 'int4'"),
        (lambda: swinkit.optimize(tiny_swin(), "int8", device="cuda:1"), "only on a CPU, not on cuda:1"),
        (lambda: swinkit.optimize(torch.nn.Linear(2, 2)), "Linear holds no Swin block"),
        (lambda: swinkit.predict("swin_t", picture(), precision="int8", device="mps"), "only on a CPU"),
        (lambda: swinkit.explain(tiny_swin(), picture(), precision="int8"), "needs gradients"),
    ],
)
def test_what_cannot_run_is_refused(call, message):
    with pytest.raises(swinkit.SwinkitError, match=message):
        call()


def test_the_verbs_and_the_commands_run_the_same_int8_model(int8, tmp_path, capsys):
    model, data = (
        tiny_swin(),
        write_images(tmp_path / "data", [f"{label}/{i}.png" for label in "abcde" for i in (1, 2)]),
    )
    model.labels = tuple("abcde")
    swinkit.save(model, tmp_path / "model")
    fast = swinkit.optimize(tmp_path / "model", "int8")

    def predicted(model, **options):
        return [result.to_dict() for result in swinkit.predict(model, data, **options)]

    def vectors(model, **options):
        return np.stack([result.vector for result in swinkit.embed(model, data, **options)])

    def printed(command):
        with pytest.raises(SystemExit, match="0"):
            main([command, str(data), "--model", str(tmp_path / "model"), "--precision", "INT8", "--json"])
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    assert printed("predict") == predicted(fast) == predicted(model, precision="int8", batch_size=3) != predicted(model)
    assert printed("eval") == [swinkit.evaluate(fast, data, precision="int8", device="cpu")]
    assert np.array_equal(vectors(fast), vectors(model, precision="int8"))
    assert 0 < np.abs(vectors(fast) - vectors(model)).max() < 0.1


def test_nan_weights_give_an_error_not_a_label(int8):
    model = tiny_swin()
    with torch.no_grad():
        model.stages[0].blocks[0].mlp.fc1.weight[0, 0] = torch.nan
    [result] = swinkit.predict(model, picture(), precision="int8")
    assert "not finite" in result.error


@pytest.mark.slow
def test_int8_keeps_swin_ts_labels_on_real_photos(int8, real_data, require_hub_model):
    require_hub_model("microsoft/swin-tiny-patch4-window7-224")
    photos = sorted(path for path in real_data("imagenet-500").glob("*/*"))[::5]
    model = swinkit.load("microsoft/swin-tiny-patch4-window7-224")
    exact, rounded = (list(swinkit.predict(model, photos, precision=precision)) for precision in ("fp32", "int8"))
    assert len(photos) == 100
    assert sum(a.labels[0].index == b.labels[0].index for a, b in zip(exact, rounded, strict=True)) >= 98
