import pytest
from helpers import tiny_vit

from swinkit.tasks.classify.defaults import classifier_defaults
from swinkit.tasks.options import FIXED_DEFAULTS, FlatOptions

STRENGTHS = ("rand_augment", "mixup", "cutmix", "erasing")


@pytest.mark.parametrize(
    ("images", "side", "on_cpu", "given", "expected"),
    [
        (250, 224, True, {}, {"epochs": 3, "batch_size": 8, "freeze": 3, "rand_augment": 0, "mixup": 0}),
        (1000, 224, True, {}, {"freeze": 2}),
        (20, 224, True, {}, {"epochs": 30, "batch_size": 8, "rand_augment": 5, "mixup": 0}),
        (5000, 224, True, {}, {"epochs": 3, "batch_size": 16, "freeze": 0}),
        (250, 224, False, {}, {"epochs": 20, "freeze": 0}),
        (10**6, 384, False, {}, {"epochs": 5, "batch_size": 16}),
        (
            50_000,
            32,
            True,
            {"scratch": True},
            {"epochs": 30, "optimizer": "muon", "crop_padding": 4, "crop_scale": None},
        ),
        (50_000, 32, True, {"scratch": True, "lr": 1e-3, "crop_scale": 0.7}, {"optimizer": None, "crop_padding": None}),
        (50_000, 32, True, {}, {"batch_size": 128, "crop_scale": 0.7, "optimizer": None}),
        (10**6, 224, False, {"scratch": True}, {"epochs": 100, "rand_augment": 9, "mixup": 0.8, "erasing": 0.25}),
        (250, 224, False, {"scratch": True, "augment": "medical"}, {"crop_scale": None, "cutmix": 0, "erasing": 0}),
        (250, 224, True, {"augment": "none", "epochs": 60}, {"epochs": 60, "freeze": 0, "rand_augment": 0}),
    ],
)
def test_defaults_follow_the_weights_the_data_and_the_device(images, side, on_cpu, given, expected):
    options = FlatOptions(**{"scratch": False, "augment": "photo", "tune": "all"} | given)
    resolved = classifier_defaults(options, tiny_vit(image_size=(side, side)), images, on_cpu)
    resolved = resolved.with_defaults(**{name: FIXED_DEFAULTS[name] for name in STRENGTHS})
    assert {name: getattr(resolved, name) for name in expected} == expected
