from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import train_options
from mask_files import blocks, read_masks, write_masks

from swinkit.data.preprocess import ImageLoader
from swinkit.models import Preprocessing, SwinConfig, ViTConfig
from swinkit.models.heads.upernet import UperNet
from swinkit.tasks.options import FlatOptions, read_config
from swinkit.tasks.segment import examples
from swinkit.tasks.segment.defaults import crop_and_resize, new_head, segmenter_defaults
from swinkit.training.defaults import before_data

SWIN = SwinConfig().headless()


def resolve_defaults(images, shape, on_cpu=True, name="a.jpg", backbone=SWIN, classes=5, **options):
    options, sizes = before_data(FlatOptions(**options)), np.tile(shape, (images, 1))
    with torch.device("meta"):
        model = UperNet(new_head(backbone, classes, images, options.head_width, on_cpu))
    size, resize = crop_and_resize(options, backbone, [name], sizes, on_cpu)
    model.preprocessing = Preprocessing(size=size, resize=resize)
    return segmenter_defaults(options, model, sizes, False, on_cpu), model


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        # The run that docs/segmentation.md reports.
        ((367, (360, 480)), {}, {"size": (224, 224), "resize": 0, "epochs": 5, "head_width": 64, "freeze": 2}),
        ((367, (360, 480)), {}, {"batch_size": 4, "lr": 1e-4, "head_lr": 3e-3, "dice": 1, "scales": (0.75, 1.5)}),
        ((367, (360, 480), False), {}, {"size": (384, 448), "epochs": 109, "head_width": 256, "freeze": 0}),
        ((20, (100, 120)), {"augment": "medical"}, {"size": (128, 128), "epochs": 50, "freeze": 0}),
        ((20_000, (512, 512)), {}, {"epochs": 1, "drop_path": None}),
        ((20_000, (512, 512), False), {}, {"epochs": 10, "head_width": 512}),
        ((200, (3000, 4000)), {}, {"resize": 336, "size": (224, 224)}),
        ((200, (3000, 4000)), {"resize": 0}, {"resize": 0}),
        ((200, (3000, 4000)), {"augment": "aerial"}, {"resize": 0}),
        ((200, (3000, 4000), True, "a.TIF"), {}, {"resize": 0}),
        ((200, (500, 500), True, "a.png", ViTConfig().headless()), {}, {"size": (224, 224)}),
        ((200, (500, 500), True, "a.png", replace(SWIN, window=(8,) * 4)), {}, {"size": (256, 256)}),
        ((200, (500, 500)), {"augment": "none"}, {"scales": (1, 1), "rand_augment": 0}),
    ],
)
def test_defaults_follow_the_data_and_the_device(data, options, expected):
    options, _ = resolve_defaults(*data, **options)
    assert {name: getattr(options, name) for name in expected} == expected


def test_the_ade20k_recipe_gives_the_model_size_and_step_count_of_the_paper():
    recipe = read_config(Path(__file__).parents[3] / "recipes/ade20k_upernet_swin_t.toml")
    options, model = resolve_defaults(20_210, (512, 683), False, classes=150, **recipe.given())
    assert sum(parameter.numel() for parameter in model.parameters()) == pytest.approx(60e6, rel=0.01)
    assert options.epochs * 20_210 / options.lr_batch == pytest.approx(160_000, rel=0.01)


def crops_of(path):
    options = train_options(augment="none").regularization
    data = read_masks(path)
    data = replace(data, splits={"train": data.splits["all"]})
    return examples.Crops(data, ImageLoader(Preprocessing(size=(8, 8), resize=None)), options)


def test_images_with_a_rare_class_get_more_of_the_crops(tmp_path):
    crops = crops_of(write_masks(tmp_path, blocks([0, 1]), *[blocks([0])] * 9))
    assert len(crops) == 10 * 12 and crops.crops[0] > 3 * crops.crops[1:].max() and crops.crops.min() >= 6


def test_large_images_are_decoded_once_an_epoch_and_few_are_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "CACHE_BYTES", 1)
    crops, loads, load = crops_of(write_masks(tmp_path, *[blocks([0, 1])] * 10)), [], examples.load_pair
    monkeypatch.setattr(examples, "load_pair", lambda *args: loads.append(args[3]) or load(*args))
    order = torch.cat(crops.steps(30)).tolist()
    assert sorted(order) == list(range(120))
    for index in order:
        crops[index]
    assert sorted(loads) == list(range(10)) and len(crops._cache) == 4
