"""The presets, defaults and reading that small images get."""

import itertools
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import tiny_swin
from torch import nn
from training_helpers import weights_of, write_folders

import swinkit
from swinkit.data import augment
from swinkit.data.preprocess import ImageLoader
from swinkit.tasks.classify import examples
from swinkit.tasks.options import read_config
from swinkit.training import report

RECIPES = Path(__file__).parents[3] / "recipes"


@pytest.fixture
def fit(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "render", lambda *args: "")
    data, numbers = write_folders(tmp_path / "data", train=(4, 4), val=(1, 1)), itertools.count()
    return lambda **options: swinkit.train(data, tmp_path / f"run{next(numbers)}", **{"workers": 0} | options)


def test_vit_cifar_matches_torch_transformer_encoder_layers():
    model, x = swinkit.create("vit_cifar").eval(), torch.randn(2, 3, 32, 32)
    tokens = torch.cat([model.cls_token.expand(2, 1, 192), model.patch_embed.proj(x).flatten(2).mT], 1)
    tokens = tokens + model.pos_embed
    names = {"attn.qkv.": "self_attn.in_proj_", "attn.proj": "self_attn.out_proj", "mlp.fc": "linear"}
    assert (tokens.shape, len(model.blocks), model.config.dropout) == ((2, 65, 192), 6, 0.1)
    for block in model.blocks:
        layer = nn.TransformerEncoderLayer(192, 4, 768, 0.1, "gelu", 1e-6, batch_first=True, norm_first=True).eval()
        state = block.state_dict()
        for ours, theirs in names.items():
            state = {key.replace(ours, theirs): tensor for key, tensor in state.items()}
        layer.load_state_dict(state)
        tokens = layer(tokens)
    torch.testing.assert_close(model(x), model.head(model.norm(tokens[:, 0])), atol=1e-4, rtol=0)


def test_swin_cifar_costs_no_more_than_vit_cifar():
    assert swinkit.info("swin_cifar")["multiply_adds"] <= swinkit.info("vit_cifar")["multiply_adds"]


def test_a_pooled_patch_is_the_maximum_of_the_filters_around_its_first_pixel():
    embed, x = tiny_swin(patch_size=2, patch_pool=True, patch_norm=False).patch_embed, torch.randn(1, 3, 6, 8)
    dense, tokens = F.conv2d(x, embed.proj.weight, embed.proj.bias, padding=1)[0], embed(x)[0]
    assert tokens.shape == (3, 4, 16)
    for row, column in itertools.product(range(3), range(4)):
        around = dense[:, max(2 * row - 1, 0) : 2 * row + 2, max(2 * column - 1, 0) : 2 * column + 2]
        torch.testing.assert_close(tokens[row, column], around.amax((1, 2)))


def test_patch_pooling_cannot_be_converted_to_other_libraries(tmp_path):
    for peer in ("official", "timm", "torchvision", "transformers"):
        with pytest.raises(swinkit.SwinkitError, match="cannot express patch_pool=True"):
            swinkit.convert(tiny_swin(patch_pool=True), tmp_path / "out", to=peer)


@pytest.mark.parametrize(("init", "spreads"), [("fixed", (0.02, 0.02)), ("fan_in", (0.7 / 8, 0.7 / 16))])
def test_init_sets_the_standard_deviation_of_fresh_weights(init, spreads):
    mlp = swinkit.create("swin_t", width=64, depths=(1,), heads=2, init=init).stages[0].blocks[0].mlp
    assert (mlp.fc1.weight.std().item(), mlp.fc2.weight.std().item()) == pytest.approx(spreads, rel=0.03)


def test_padded_crops_cover_every_offset_and_flip_about_equally():
    image = torch.rand(3, 8, 8)
    crops = F.pad(image, (2,) * 4).unfold(1, 8, 1).unfold(2, 8, 1).flatten(1, 2).transpose(0, 1)
    crops = torch.cat([crops, crops.flip(3)])
    change = augment.Framing(kind="photo", size=(8, 8), interpolation="bicubic", crop_scale=None, crop_padding=2)
    seen = Counter((crops == change(image)).flatten(1).all(1).nonzero().item() for _ in range(2000))
    assert len(seen) == 50 and 20 < min(seen.values()) <= max(seen.values()) < 65


def test_small_images_are_cached_and_the_cache_does_not_change_the_weights(fit, monkeypatch):
    load, reads = ImageLoader.read, Counter()
    monkeypatch.setattr(
        ImageLoader, "read", lambda self, path, *rest, **named: reads.update([path]) or load(self, path, *rest, **named)
    )
    options = {"model": tiny_swin(), "scratch": True, "epochs": 3, "crop_padding": 2, "erasing": 0.5}
    kept = weights_of(fit(**options).out)
    assert list(reads.values()) == [1] * 8
    monkeypatch.setattr(examples, "CACHE_BYTES", 3 * 20 * 24 * 5)  # room for five
    reads.clear()
    torch.testing.assert_close(weights_of(fit(**options).out), kept, atol=0, rtol=0)
    assert sorted(reads.values()) == [1] * 5 + [3, 3, 4]


@pytest.mark.parametrize(("model", "table_rate"), [("swin_cifar", 0.05), ("vit_cifar", None)])
def test_a_preset_with_no_weights_trains_from_scratch_and_keeps_its_config(fit, model, table_rate):
    with pytest.raises(swinkit.SwinkitError, match=f"no published weights.*--model {model}"):
        swinkit.load(model)
    run = fit(model=model, epochs=1)
    options = read_config(run.out / "config.toml")
    assert (options.scratch, options.optimizer, options.bias_table_lr) == (True, "muon", table_rate)
    assert swinkit.load(run.out).config == swinkit.create(model, num_classes=2).config


def test_bias_table_lr_applies_only_to_the_bias_tables(fit):
    """Adam's first step moves each weight that has a gradient by the rate."""
    model = tiny_swin(num_classes=2)
    model.labels = ("blue", "green")
    after = weights_of(fit(model=model, epochs=1, freeze=0, lr=1e-4, bias_table_lr=0.1, warmup_epochs=0).out)
    moved = {name: (after[name] - before).abs().max().item() for name, before in model.state_dict().items()}
    assert moved["stages.1.blocks.1.attn.relative_position_bias_table"] == pytest.approx(0.1, rel=0.01)
    assert moved["stages.1.blocks.1.norm1.bias"] == pytest.approx(1e-4, rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "vit_cifar", "bias_table_lr": 0.1}, "bias_table_lr does nothing"),
        ({"model": "vit_cifar", "crop_padding": 17}, "at most half"),
        ({"model": "vit_cifar", "crop_padding": 4, "augment": "medical"}, "crop_padding does nothing"),
    ],
)
def test_an_inapplicable_option_is_refused(fit, options, message):
    with pytest.raises(swinkit.SwinkitError, match=message):
        fit(**options)


def test_the_tutorial_recipe_turns_off_every_default_regulariser(fit):
    options = read_config(fit(config=RECIPES / "cifar10_tutorial.toml", epochs=1).out / "config.toml")
    assert (options.optimizer, options.head_lr, options.schedule) == ("adamw", options.lr, "cosine")
    assert options.crop_padding and options.crop_scale is None
    extras = ("rand_augment", "mixup", "cutmix", "erasing", "label_smoothing", "drop_path", "warmup_epochs", "clip")
    assert not any(getattr(options, name) for name in (*extras, "bias_table_lr"))
