from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import tiny_swin, tiny_vit
from sklearn.utils import compute_class_weight

from swinkit._errors import UsageError
from swinkit.data.samples import Samples
from swinkit.models import Preprocessing
from swinkit.tasks.classify.loss import Loss, Teacher, class_weights
from swinkit.tasks.options import Distillation

LABELS = torch.tensor([0, 0, 0, 1, 2, 2])
TARGETS = F.one_hot(LABELS).float()
SAMPLES = Samples("", b"", np.zeros((6, 2)), LABELS[:, None].numpy(), np.zeros(6), np.arange(6))


def loss_of(logits, multi_label=False, weights=None, teacher_logits=None, label_smoothing=0.0, **options):
    options = Distillation(**options)
    teacher = None if teacher_logits is None else lambda images: teacher_logits
    model = tiny_swin(depths=(1,), heads=(1,), window=(1,))
    model.forward = lambda x: x
    return Loss(label_smoothing, options, multi_label, torch.ones(3) if weights is None else weights, teacher)(
        model, logits, TARGETS
    )


def test_balanced_class_weights_match_scikit_learn():
    expected = compute_class_weight("balanced", classes=np.arange(3), y=LABELS.numpy())
    weights, logits = class_weights("balanced", "abc", SAMPLES, False), torch.randn(6, 3)
    assert weights.tolist() == pytest.approx(expected)
    torch.testing.assert_close(loss_of(logits, weights=weights), F.cross_entropy(logits, LABELS, weights))


def test_weights_by_name_and_for_several_labels():
    assert class_weights({"DOG": 7}, ["cat", "dog", "fox"], SAMPLES, False).tolist() == [0.5, 3.5, 0.5]
    assert class_weights("balanced", "abc", SAMPLES, True).tolist() == [1, 5, 2]
    with pytest.raises(UsageError, match="Did you mean 'dog'"):
        class_weights({"dogs": 7}, ["cat", "dog", "fox"], SAMPLES, False)


def test_several_labels_with_smoothing():
    logits, weights = torch.randn(6, 3), torch.tensor([1.0, 5, 2])
    yes, p = 0.1 + 0.8 * TARGETS, logits.sigmoid()
    expected = -(torch.where(TARGETS == 1, weights, 1) * (yes * p.log() + (1 - yes) * (1 - p).log())).mean()
    torch.testing.assert_close(loss_of(logits, True, weights, label_smoothing=0.2), expected)
    unsmoothed = F.binary_cross_entropy_with_logits(logits, TARGETS, pos_weight=weights)
    torch.testing.assert_close(loss_of(logits, True, weights), unsmoothed)


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_loss_of_a_mixed_target_is_the_mix_of_the_losses(multi_label):
    loss = Loss(0.1, Distillation(), multi_label, torch.tensor([0.2, 30, 2]), None)
    logits, others = torch.randn(6, 3), TARGETS.roll(1, 0)
    mixed, first, second = (loss(lambda x: x, logits, t) for t in (TARGETS.lerp(others, 0.3), TARGETS, others))
    torch.testing.assert_close(mixed, 0.7 * first + 0.3 * second)


def test_soft_distillation():
    logits, teacher_logits = torch.randn(2, 6, 3)
    p, q = (teacher_logits / 3).softmax(1), (logits / 3).softmax(1)
    expected = 0.75 * F.cross_entropy(logits, LABELS) + 0.25 * 9 * (p * (p / q).log()).sum(1).mean()
    torch.testing.assert_close(
        loss_of(logits, teacher_logits=teacher_logits, distill="soft", distill_weight=0.25, temperature=3), expected
    )


@pytest.mark.parametrize(
    ("distill", "optimum"),
    [("soft", lambda teacher_logits: teacher_logits), ("hard", lambda teacher_logits: teacher_logits * 1e4)],
)
def test_multi_label_distillation_is_minimal_at_the_teacher_output(distill, optimum):
    teacher_logits = torch.randn(6, 3)
    for logits, is_optimum in (optimum(teacher_logits), True), (-teacher_logits, False):
        logits = logits.clone().requires_grad_()
        loss_of(
            logits, True, teacher_logits=teacher_logits, distill=distill, distill_weight=1, temperature=2
        ).backward()
        assert (logits.grad.abs().max() < 1e-6) == is_optimum


def test_deits_second_head_learns_from_the_teacher():
    model, images, teacher_logits = (
        tiny_vit(distilled=True, num_classes=3),
        torch.randn(6, 3, 32, 32),
        torch.randn(6, 3),
    )
    options = Distillation(distill="hard", distill_weight=0.5)
    first, second = model(images, each_head=True)
    expected = (F.cross_entropy(first, LABELS) + F.cross_entropy(second, teacher_logits.argmax(1))) / 2
    torch.testing.assert_close(
        Loss(0.0, options, False, torch.ones(3), lambda _: teacher_logits)(model, images, TARGETS), expected
    )


def test_the_teacher_sees_images_in_its_own_size_and_scaling():
    model, cpu = tiny_swin(), torch.device("cpu")
    model.preprocessing = Preprocessing(size=(32, 32), mean=(0.5,) * 3, std=(0.25,) * 3, ranges=((0, 1000),) * 3)
    student = Preprocessing(size=(16, 16), mean=(0.1,) * 3, std=(0.5,) * 3, ranges=((100, 300),) * 3)
    stored = 100 + 200 * torch.rand(2, 3, 1, 1)
    teacher_logits = Teacher(model, [4, 1], student, cpu)((((stored - 100) / 200 - 0.1) / 0.5).expand(-1, -1, 16, 16))
    expected = model(((stored / 1000 - 0.5) / 0.25).expand(-1, -1, 32, 32))[:, [4, 1]]
    torch.testing.assert_close(teacher_logits, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(UsageError, match="takes 3 channels, and the data has 5"):
        Teacher(model, [0], SimpleNamespace(mean=(0,) * 5), cpu)
