"""Every training option has an effect, and the documented one."""

import json
from types import SimpleNamespace

import pytest
import torch
from helpers import tiny_swin, tiny_vit
from safetensors.torch import load_file
from training_helpers import CLASSES, before_call, history_of, same, save_model, weights_of, write_folders

import swinkit
from swinkit._errors import UsageError
from swinkit.data.options import DATA_OPTIONS
from swinkit.models.backbones.layers import Block
from swinkit.ops import cpu
from swinkit.ops.cpu import builds
from swinkit.tasks import TASKS
from swinkit.tasks.classify.training import Training
from swinkit.tasks.options import OPTIONS, read_config
from swinkit.training.run_folder import RunFolder

TEACHER = {"teacher": True}
# The option, its value, and the options that the runs with and without it have in common.
CHANGE_THE_WEIGHTS = [
    ("scratch", True, {"lr": 1e-3, "head_lr": 1e-3, "freeze": 0, "drop_path": 0}),
    ("size", 24, {}),
    ("window", 4, {"freeze": 0}),
    ("range", (0, 128), {"freeze": 0}),
    ("bands", (3, 2, 1), {}),
    ("head_lr", 0.1, {}),
    ("head_weight_decay", 10, {}),
    ("layer_decay", 0.5, {}),
    ("epochs", 2, {}),
    ("batch_size", 4, {"lr": 1e-3}),
    ("accumulate", 2, {"lr": 1e-3}),
    ("optimizer", "muon", {}),
    ("lr", 1e-2, {"head_lr": 1e-2}),
    ("bias_table_lr", 0.1, {"freeze": 0}),
    ("lr_batch", 64, {"lr": 1e-3}),
    ("weight_decay", 10, {"head_weight_decay": 0}),
    ("schedule", "restarts", {"epochs": 2}),
    ("schedule", "plateau", {}),
    ("schedule", "linear", {}),
    ("schedule", "steps", {}),
    ("step_epochs", 1, {"schedule": "steps", "epochs": 2}),
    ("warmup_epochs", 0.7, {}),
    ("restart_epochs", 2, {"schedule": "restarts", "epochs": 2}),
    ("plateau_epochs", 1, {"schedule": "plateau", "epochs": 3, "metric": "top5"}),
    ("clip", 1e-3, {}),
    ("augment", "aerial", {"freeze": 0}),
    ("augment", "medical", {"freeze": 0}),
    ("augment", "none", {"freeze": 0}),
    ("crop_scale", 0.2, {}),
    ("crop_padding", 4, {"crop_scale": 0.7}),
    ("rand_augment", 9, {}),
    ("mixup", 0.8, {}),
    ("cutmix", 1, {}),
    ("erasing", 0.9, {}),
    ("label_smoothing", 0.4, {}),
    ("drop_path", 0.6, {}),
    ("ema", 0.9, {}),
    ("class_weights", "balanced", {}),
    ("class_weights", "red=5", {}),
    ("teacher", True, {}),
    ("distill", "hard", TEACHER),
    ("distill_weight", 0.9, TEACHER),
    ("temperature", 6, TEACHER),
    ("seed", 1, {}),
    ("precision", "fp16", {"epochs": 3}),
]
TESTED_SEPARATELY = {"task", "model", "tune", "freeze", "val_fraction", "metric", "patience", "device", "workers"}
TESTED_SEPARATELY |= {
    "checkpointing",
    "save_minutes",
    "tensorboard",
    "folds",
    "fold",
    *DATA_OPTIONS.keys() - {"ignore_index"},
}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("teacher"), tiny_vit(num_classes=3), CLASSES)


def test_every_classification_option_is_covered_by_this_file():
    ours = set(filter(TASKS["classify"].takes, OPTIONS))
    assert {name for name, *_ in CHANGE_THE_WEIGHTS} | TESTED_SEPARATELY == ours


@pytest.mark.parametrize("option", [{"head": "atss"}, {"head_width": 32}, {"ignore_index": 0}, {"scales": (1, 2)}])
def test_another_tasks_option_is_refused(fit, option):
    with pytest.raises(UsageError, match=f"{next(iter(option))} is for --task .* to classify"):
        fit(**option)


def test_the_same_options_give_the_same_weights(fit):
    first = fit().out
    torch.manual_seed(5)
    state = torch.get_rng_state()
    assert same(weights_of(first), weights_of(fit().out))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("build", "gives_way"), [("avx2", True), ("avx512_bf16", False), ("neon_dot", False)])
def test_bf16_gives_way_to_fp32_on_an_x86_cpu_without_it(fit, monkeypatch, caplog, build, gives_way):
    monkeypatch.setattr(cpu, "active_kernel", lambda: SimpleNamespace(name=build))
    monkeypatch.setattr(builds, "cpu_features", lambda: builds.BUILDS[build].needs)
    assert same(weights_of(fit(precision="bf16").out), weights_of(fit().out)) == gives_way
    assert ("runs in fp32" in caplog.text) == gives_way


@pytest.fixture(scope="module")
def baselines():
    """Trained weights by their options, so that each baseline is trained once."""
    return {}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "value", "shared"), CHANGE_THE_WEIGHTS, ids=str)
def test_an_option_changes_the_trained_weights(fit, teacher, baselines, name, value, shared):
    def train(options):
        return weights_of(fit(**options | ({"teacher": teacher} if "teacher" in options else {})).out)

    if str(shared) not in baselines:
        baselines[str(shared)] = train(shared)
    assert not same(baselines[str(shared)], train(shared | {name: value}))


def changed_and_all_names(run, pretrained):
    before, after = load_file(pretrained / "model.safetensors"), weights_of(run)
    return {name for name in after if not torch.equal(before[name], after[name])}, set(after)


def test_tune_trains_only_the_head_or_the_biases(fit, pretrained):
    changed, names = changed_and_all_names(fit(tune="head").out, pretrained)
    assert changed == {"head.weight", "head.bias"}
    changed, names = changed_and_all_names(fit(tune="biases").out, pretrained)
    assert changed == {name for name in names if name.endswith(".bias")} | {"head.weight"}


@pytest.mark.parametrize("stages", [0, 1, 2])
def test_frozen_stages_keep_their_weights(fit, pretrained, stages):
    changed, names = changed_and_all_names(fit(freeze=stages).out, pretrained)
    frozen = ("patch_embed", "stages.0", "stages.1")[: stages and stages + 1]
    assert changed == {name for name in names if not name.startswith(frozen)}


def test_freeze_counts_quarters_of_a_vit(fit, tmp_path):
    source = save_model(tmp_path / "vit", tiny_vit(depth=4))
    changed, names = changed_and_all_names(fit(model=source, freeze=3).out, source)
    assert changed == {name for name in names if name.startswith(("blocks.3", "norm", "head"))}
    with pytest.raises(UsageError, match="has 4 stages"):
        fit(model=source, freeze=5)


def test_a_model_object_can_be_trained_and_is_not_modified(fit):
    model = tiny_swin(version=2, output_norms=(0, 1))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    trained = swinkit.load(fit(model=model, optimizer="muon", freeze=0).out)
    assert (trained.config.version, trained.labels) == (2, CLASSES)
    assert same(model.state_dict(), before)


def test_a_run_started_from_a_model_object_cannot_be_repeated_from_its_config(fit, data, tmp_path):
    config = fit(model=tiny_swin()).out / "config.toml"
    with pytest.raises(UsageError, match="a model passed in Python"):
        swinkit.train(data, tmp_path / "again", config=config)


def test_the_task_is_inferred_and_an_unknown_task_or_device_is_refused(fit):
    assert read_config(fit(device=None).out / "config.toml").task == "classify"
    with pytest.raises(UsageError, match="task must be one of classify"):
        fit(task="paint")
    with pytest.raises(UsageError, match="no device 'cuda:99'"):
        fit(device="cuda:99")


def test_eval_scores_the_images_that_val_fraction_held_out(fit, tmp_path):
    data = write_folders(tmp_path / "unsplit", all=(10, 10, 10))
    result = fit(data, val_fraction=0.4, seed=3)
    assert (result.history[0]["images"], result.metrics["images"]) == (18, 12)
    assert len(json.loads((result.out / "held_out.json").read_text())["sizes"]) == 12
    again = swinkit.evaluate(result.out, data)
    assert sum(row["images"] for row in again["per_class"].values()) == 12
    assert again["auroc"] == pytest.approx(result.metrics["auroc"])


@pytest.mark.parametrize(("metric", "best", "epochs"), [("top1", 2, 4), ("loss", 1, 3), ("macro_f1", 5, 5)])
def test_the_metric_picks_the_best_epoch_and_patience_stops_early(fit, monkeypatch, metric, best, epochs):
    scripted_scores = {"top1": [0.1, 0.9, 0.5, 0.5, 1], "loss": [1, 2, 3, 0, 0], "macro_f1": [0.1, 0.1, 0.2, 0.2, 0.3]}
    score, seen = Training.score, []

    def scripted(self, split, predictions):
        evaluation = score(self, split, predictions)
        seen.append(evaluation.metrics["loss"])
        evaluation.metrics.update({name: values[len(seen) - 1] for name, values in scripted_scores.items()})
        exact = {name: [value, value] for name, value in evaluation.metrics.items()}
        return evaluation._replace(intervals=lambda names: exact)

    monkeypatch.setattr(Training, "score", scripted)
    result = fit(epochs=5, patience=2, metric=metric)
    assert (result.best_epoch, len(history_of(result.out))) == (best, epochs)
    # best/ holds that epoch's weights: scored again, they give its true loss.
    monkeypatch.setattr(Training, "score", score)
    assert fit(out=result.out, epochs=5, resume=True).metrics["loss"] == seen[best - 1]


def test_workers_read_in_other_processes_and_give_the_same_weights(fit, monkeypatch):
    from swinkit.data.preprocess import ImageLoader

    monkeypatch.setattr("swinkit.tasks.classify.examples._SMALL_FILE", 0)  # or these would be decoded beforehand
    reads = before_call(monkeypatch, ImageLoader, "read", 0, None)
    with_workers = fit(workers=2, epochs=2, rand_augment=9, mixup=1).out
    assert not reads
    assert same(weights_of(with_workers), weights_of(fit(epochs=2, rand_augment=9, mixup=1).out))
    assert len(reads) == 2 * 21


def test_checkpointing_recomputes_blocks_and_gives_the_same_weights(fit, monkeypatch):
    calls = before_call(monkeypatch, Block, "forward", 0, None)
    plain, count = fit(freeze=0, drop_path=0.5).out, len(calls)
    recomputed = fit(freeze=0, drop_path=0.5, checkpointing=True).out
    assert len(calls) == 2 * count + 3 * 3  # three blocks in each of three steps
    torch.testing.assert_close(weights_of(recomputed), weights_of(plain))


@pytest.mark.parametrize(("minutes", "saves"), [(0, 3), (60, 1)])
def test_save_minutes_sets_how_often_the_state_is_saved(fit, monkeypatch, minutes, saves):
    commits = before_call(monkeypatch, RunFolder, "commit", 0, None)
    fit(save_minutes=minutes)
    assert len(commits) == saves


def test_tensorboard_logs_each_step_and_epoch(fit):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    result = fit(tensorboard=True, epochs=2)
    events = reader.EventAccumulator(str(result.out / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [1, 2, 3, 4, 5, 6]
    assert [event.value for event in events.Scalars("val/loss")] == pytest.approx(
        [x["val_loss"] for x in result.history]
    )


def test_ema_is_the_running_average_of_the_steps(fit, monkeypatch):
    commit, seen = RunFolder.commit, []

    def spy(self, state, last):
        seen.append({part: state[1][part]["head.weight"].clone() for part in ("model", "average")})
        commit(self, state, last)

    monkeypatch.setattr(RunFolder, "commit", spy)
    run = fit(ema=0.2, save_minutes=0).out
    average = 0  # a new head starts at zero
    for decay, step in zip([1 / 10, 2 / 11, 0.2], seen, strict=True):
        average = decay * average + (1 - decay) * step["model"]
    torch.testing.assert_close(weights_of(run, "best")["head.weight"], average)


@pytest.mark.parametrize("distill", ["soft", "hard"])
def test_a_student_follows_its_teacher_against_the_labels(fit, data, distill):
    teacher = swinkit.load(fit(epochs=4, lr=3e-3, head_lr=0.1).out)
    assert swinkit.evaluate(teacher, data)["top1"] == 1
    teacher.labels = ("green", "red", "blue")
    student = fit(epochs=4, lr=3e-3, head_lr=0.1, teacher=teacher, distill=distill, distill_weight=1).out
    confusion = swinkit.evaluate(student / "last", data)["confusion"]
    assert confusion == {"blue": {"green": 3}, "green": {"red": 2}, "red": {"blue": 2}}


@pytest.mark.parametrize(
    "option", [{"temperature": 3}, {"restart_epochs": 2}, {"augment": "medical", "crop_scale": 0.5}]
)
def test_an_option_that_would_do_nothing_is_refused(fit, option):
    with pytest.raises(UsageError, match="does nothing without"):
        fit(**option)
