import logging
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from training_helpers import CLASSES, before_call, same, save_model, weights_of, write_folders, write_image

import swinkit
from swinkit import SwinkitError
from swinkit.data.preprocess import ImageLoader
from swinkit.tasks.classify.training import Training
from swinkit.tasks.options import read_config


def test_matches_a_plain_pytorch_loop(fit, data, tmp_path):
    """One step an epoch, in four uneven batches, against all images at once."""
    source = save_model(tmp_path / "named", labels=CLASSES)
    recipe = {"lr": 1e-2, "head_lr": 1e-2, "weight_decay": 0.3, "clip": 0.5, "warmup_epochs": 1, "label_smoothing": 0.1}
    result = fit(model=source, epochs=4, batch_size=6, accumulate=4, augment="none", drop_path=0, **recipe)

    model = swinkit.load(source)
    paths = sorted(data.glob("train/*/*"))
    images = torch.stack([ImageLoader(model.preprocessing).prepare(path) for path in paths])
    labels = torch.tensor([CLASSES.index(path.parent.name) for path in paths])
    plain = [p for name, p in model.named_parameters() if p.ndim == 1 or "table" in name]
    decayed = [p for name, p in model.named_parameters() if p.ndim > 1 and "table" not in name]
    optimizer = torch.optim.AdamW([{"params": decayed}, {"params": plain, "weight_decay": 0}], weight_decay=0.3)
    for line, factor in zip(result.history, [0.5, 1, 0.01 + 0.99 * 0.75, 0.01 + 0.99 * 0.25], strict=True):
        loss = F.cross_entropy(model(images), labels, label_smoothing=0.1)
        assert (line["loss"], line["lr"]) == pytest.approx((loss.item(), 1e-2 * factor), rel=1e-4)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = 1e-2 * factor
        optimizer.step()
    torch.testing.assert_close(swinkit.load(result.out / "last")(images), model(images), atol=1e-3, rtol=1e-3)


def test_it_learns_and_reports_the_same_scores_as_eval(fit, tmp_path):
    data = write_folders(tmp_path / "data", train=(10, 7, 4), val=(3, 2), test=(2, 2, 5))
    result = fit(data, scratch=True, epochs=6, lr=5e-3)
    assert result.metrics["top1"] == 1
    assert result.history[-1]["loss"] < 0.8 * result.history[0]["loss"]
    assert result.test_metrics["images"] == 9
    assert result.test_metrics["top1"] == swinkit.evaluate(result.out, data, split="test")["top1"]


def test_the_test_split_does_not_affect_the_best_weights(fit, tmp_path):
    plain = fit(write_folders(tmp_path / "plain", train=(8, 8)), epochs=2)
    tested = fit(write_folders(tmp_path / "tested", train=(8, 8), test=(5, 5)), epochs=2)
    assert same(weights_of(plain.out, "best"), weights_of(tested.out, "best"))
    assert (plain.metrics, plain.test_metrics) == (tested.metrics, {})


def test_it_learns_multi_label_data(fit, tmp_path):
    rng, rows = np.random.default_rng(0), ["path,labels"]
    for index in range(42):
        colours = [name for bit, name in enumerate(CLASSES) if (index % 7 + 1) >> bit & 1]
        write_image(tmp_path / f"{index}.png", colours, rng)
        rows.append(f"{index}.png,{';'.join(colours)}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    result = fit(tmp_path / "labels.csv", epochs=8, lr=5e-3, freeze=0, class_weights="balanced", mixup=0.1)
    assert swinkit.load(result.out).multi_label
    assert result.metrics["mean_ap"] > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("augment", ["photo", "medical", "aerial", "none"])
def test_many_bands_are_scaled_and_learnt(fit, tmp_path, augment):
    import tifffile

    rng = np.random.default_rng(0)
    for index in range(24):
        bands = rng.uniform(1000, 1100, (5, 20, 20)).astype(np.float32)
        bands[4] += 400 * (index % 2)
        path = tmp_path / "bands" / str(index % 2) / f"{index}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, bands, photometric="minisblack", planarconfig="separate")
    result = fit(tmp_path / "bands", augment=augment, epochs=4, lr=3e-3, rand_augment=3, erasing=0.1)
    ranges = swinkit.load(result.out).preprocessing.ranges
    assert np.allclose(ranges, [(1000, 1100)] * 4 + [(1000, 1500)], atol=2)
    assert result.metrics["top1"] == 1


def test_medical_augmentation_saves_a_model_with_no_centre_crop(fit, tmp_path):
    model = swinkit.create("swin_t", width=8, depths=(1,), heads=(1,), size=80)
    assert swinkit.load(fit(model=model).out).preprocessing.resize == 91
    assert swinkit.load(fit(model=model, augment="medical").out).preprocessing.resize is None


def test_pretrained_head_rows_are_reused_by_class_name(fit, tmp_path):
    source = save_model(tmp_path / "named", labels=("Red", "blue", "green"))
    head = weights_of(fit(model=source, lr=1e-9, head_lr=1e-9).out)["head.weight"]
    torch.testing.assert_close(head, load_file(source / "model.safetensors")["head.weight"][[1, 2, 0]])


def test_unreadable_files_are_listed_once_and_skipped(fit, tmp_path, caplog):
    data = write_folders(tmp_path / "data", train=(4, 4), val=(2, 2))
    bad = [data / "train/blue/0.png", data / "val/green/1.png"]
    for path in bad:
        path.write_bytes(path.read_bytes()[:60])
    result = fit(data, epochs=2, batch_size=1)
    assert [(line["images"], line["val_images"], line["skipped_steps"]) for line in result.history] == [(7, 3, 0)] * 2
    assert [caplog.text.count(str(path)) for path in bad] == [1, 1]
    for path in data.glob("val/*/*"):
        path.write_bytes(b"")
    with pytest.raises(SwinkitError, match="No image of the val split"):
        fit(data)


@pytest.mark.parametrize("poison", [lambda loss: loss * math.nan, lambda loss: loss + (loss - loss.detach()).sqrt()])
def test_a_step_that_is_not_finite_is_skipped_and_counted(fit, monkeypatch, caplog, poison):
    loss, calls = Training.loss, iter(range(99))
    monkeypatch.setattr(Training, "loss", lambda *args: poison(loss(*args)) if next(calls) == 1 else loss(*args))
    result = fit(epochs=2)
    assert [line["skipped_steps"] for line in result.history] == [1, 0]
    assert "Skipped 1 of 3 steps" in caplog.text
    state = load_file(result.out / "state.safetensors")
    assert state["optimizer/head.weight/step"] == 5
    assert all(tensor.isfinite().all() for tensor in state.values())


@pytest.mark.parametrize("epochs", [1, 9])
def test_a_run_that_stays_not_finite_stops_and_says_why(fit, monkeypatch, epochs):
    loss = Training.loss
    monkeypatch.setattr(Training, "loss", lambda *args: loss(*args) * math.inf)
    with pytest.raises(SwinkitError, match=rf"for {min(3 * epochs, 10)} steps in a row.*lower --lr"):
        fit(epochs=epochs)


def test_a_diverging_run_suggests_a_lower_learning_rate(fit):
    with pytest.raises(SwinkitError, match=r"not finite.*lower --lr 1e\+30"):
        fit(lr=1e30, epochs=5)


def test_running_out_of_memory_names_the_options_that_help(fit, monkeypatch):
    before_call(monkeypatch, Training, "loss", 2, lambda: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(SwinkitError, match=r"Out of memory.*--batch-size.*--accumulate.*--checkpointing"):
        fit()


def test_defaults_follow_the_model_and_are_printed(fit, caplog):
    caplog.set_level(logging.INFO, "swinkit")

    def resolved(**options):
        return read_config(fit(**options).out / "config.toml")

    tuned, fresh = resolved(), resolved(scratch=True)
    assert (tuned.freeze, fresh.freeze) == (1, 0)
    assert tuned.lr < fresh.lr == fresh.head_lr and tuned.head_lr > tuned.lr
    whole = resolved(freeze=0)
    assert whole.lr > 3 * tuned.lr
    assert [resolved(freeze=0, lr=lr).head_lr for lr in (1e-6, 1e-4, 0.05)] == [2e-5, whole.head_lr, 0.05]
    assert resolved(accumulate=4).lr == pytest.approx(2 * tuned.lr, rel=0.05)
    assert f"lr={tuned.lr}" in caplog.text and "images/s" in caplog.text and " left" in caplog.text


def test_the_resolved_config_repeats_the_run(fit, data, tmp_path):
    first = fit(class_weights={"red": 2}, size=(16, 24), window=(2, 4), schedule="restarts", seed=7).out
    second = swinkit.train(data, out=tmp_path / "again", config=first / "config.toml").out
    assert same(weights_of(first), weights_of(second))
    third = swinkit.train(data, out=tmp_path / "other", config=first / "config.toml", seed=8).out
    assert read_config(third / "config.toml").seed == 8


def test_the_loss_picks_the_best_epoch_when_the_metric_is_undefined(fit, tmp_path, caplog):
    data = write_folders(tmp_path / "data", train=(8, 8), val=(3,))
    result = fit(data, metric="AUROC", patience=1, epochs=3, lr=1e-3, head_lr=1e-2)
    assert (result.metrics["auroc"], len(result.history), result.best_epoch) == (None, 3, 3)
    assert caplog.text.count("does not define auroc") == 1


def test_lr_sets_the_head_rate_when_only_the_head_is_tuned(fit):
    first, second = (fit(tune="head", **{name: 1e-2}).out for name in ("lr", "head_lr"))
    assert same(weights_of(first), weights_of(second))


def test_a_warm_up_longer_than_the_run_gets_a_warning(fit, caplog):
    fit(warmup_epochs=0.9)
    assert "never reaches" not in caplog.text
    fit(warmup_epochs=20)
    assert "never reaches" in caplog.text


def test_a_models_value_range_is_kept_unless_another_is_given(fit):
    windowed = fit(range=(50, 200)).out
    assert swinkit.load(fit(model=windowed).out).preprocessing.ranges == ((50, 200),) * 3
    assert swinkit.load(fit(model=windowed, range=(20, 220)).out).preprocessing.ranges == ((20, 220),) * 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_gradient_mode_changes_nothing(fit, mode):
    with mode():
        inside = fit().out
    assert same(weights_of(inside), weights_of(fit().out))


def test_a_range_for_deeper_images_does_not_darken_8_bit_ones(fit, data):
    image = next(data.rglob("*.png"))
    with_range, without = (swinkit.transform(swinkit.load(fit(**given).out)) for given in ({"range": (0, 4000)}, {}))
    assert torch.equal(with_range(image), without(image))
