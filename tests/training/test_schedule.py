import numpy as np
import pytest
import torch
from helpers import train_options
from torch.optim import lr_scheduler

from swinkit.tasks.intervals import intervals_of
from swinkit.training.schedule import FLOOR, best_epoch, rate_factor, top_epoch


def ours(steps, history=(), **options):
    options = train_options(**{"epochs": 6} | options).optimization
    return [rate_factor(options, step, 5, history, "top1") for step in steps]


def torchs(kind, period, count):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler, rates = kind(optimizer, period, eta_min=FLOOR), []
    for _ in range(count):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    return rates


def test_warm_up_then_cosine():
    expected = [1 / 5, 2 / 5, 3 / 5, 4 / 5, *torchs(lr_scheduler.CosineAnnealingLR, 26, 26)]
    assert ours(range(30), schedule="cosine", warmup_epochs=0.8) == pytest.approx(expected)


def test_restarts_fall_on_epochs_whatever_the_warm_up():
    expected = torchs(lr_scheduler.CosineAnnealingWarmRestarts, 10, 30)
    assert ours(range(30), schedule="restarts", restart_epochs=2) == pytest.approx(expected)
    warmed = ours(range(30), schedule="restarts", restart_epochs=2, warmup_epochs=0.6)
    assert (warmed[3], warmed[10:]) == (1, pytest.approx(expected[10:]))


@pytest.mark.parametrize("wait", [1, 2, 3])
def test_plateau_matches_torch(wait):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, wait - 1, threshold=0, min_lr=FLOOR)
    history = []
    for score in (torch.rand(25) + torch.arange(25) / 20).round(decimals=1).tolist():
        history.append({"val_top1": score})
        scheduler.step(score)
        assert ours([99], history, schedule="plateau", plateau_epochs=wait) == [optimizer.param_groups[0]["lr"]]
    assert optimizer.param_groups[0]["lr"] < 1


def test_the_loss_breaks_ties_and_replaces_an_undefined_metric():
    scores = [(0.5, 0.1), (0.9, 0.7), (0.9, 0.3), (0.9, 0.3)]
    history = [{"epoch": n, "val_top1": a, "val_loss": b, "val_auroc": None} for n, (a, b) in enumerate(scores, 1)]
    assert [best_epoch(history, metric) for metric in ("top1", "loss", "auroc")] == [3, 1, 1]


def test_linear_matches_torch_polynomial_decay():
    options = train_options(schedule="linear", epochs=4, warmup_epochs=0).optimization
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    peer = torch.optim.lr_scheduler.PolynomialLR(optimizer, total_iters=20)
    for step in range(20):
        assert rate_factor(options, step, 5, [], "top1") == pytest.approx(peer.get_last_lr()[0])
        optimizer.step()
        peer.step()


def test_steps_cut_the_rate_tenfold_after_each_named_epoch():
    options = train_options(schedule="steps", step_epochs=(2, 3), epochs=4, warmup_epochs=0).optimization
    assert [rate_factor(options, step, 2, [], "top1") for step in range(8)] == pytest.approx(
        [1] * 4 + [0.1] * 2 + [0.01] * 2
    )


@pytest.mark.parametrize("figure", [None, 0.0])
def test_the_last_epoch_is_best_when_all_scores_are_equal_or_undefined(figure):
    assert best_epoch([{"epoch": epoch, "val_box_ap": figure} for epoch in (1, 2, 3)], "box_ap") == 3


def test_with_random_labels_the_best_epoch_flatters_far_less_than_the_top_one():
    """Ten epochs of guessing two classes on 20 images, each unlike the others, which is the worst case."""
    rng, groups = np.random.default_rng(0), np.arange(20)
    intervals = [intervals_of(lambda kept, n=n: {"top1": (groups < n)[kept].mean()}, groups)["top1"] for n in range(21)]
    runs = [
        [{"epoch": epoch, "val_top1": n / 20, "interval": intervals[n]} for epoch, n in enumerate(hits, 1)]
        for hits in rng.binomial(20, 0.5, (500, 10))
    ]
    top, best = (np.mean([run[pick(run, "top1") - 1]["val_top1"] for run in runs]) for pick in (top_epoch, best_epoch))
    assert best - 0.5 < (top - 0.5) / 3


@pytest.mark.parametrize(("first", "best"), [(1.6, 2), (1.4, 1)])
def test_an_earlier_error_must_be_lower_by_both_margins(first, best):
    history = [
        {"epoch": 1, "val_mae": first, "interval": [0, first + 0.3]},
        {"epoch": 2, "val_mae": 2.0, "interval": [1.6, 9]},
    ]
    assert best_epoch(history, "mae") == best
