"""The overrides of `load`."""

import peer_models as peers
import pytest
import timm
import torch
from helpers import tiny_swin, tiny_vit
from peer_models import assert_same_logits, images, saved
from timm.data import ImageNetInfo
from timm.models import adapt_input_conv

import swinkit
from swinkit._errors import UsageError


@pytest.fixture
def reload(tmp_path):
    def through_a_folder(model, **overrides):
        swinkit.save(model, tmp_path / "m", overwrite=True)
        return swinkit.load(tmp_path / "m", **overrides)

    return through_a_folder


@pytest.mark.parametrize("make", [tiny_swin, lambda: tiny_vit(distilled=True)])
def test_a_new_head_keeps_the_backbone(reload, caplog, make):
    model, x = make(), images(32)
    model.labels = tuple("abcde")
    assert_same_logits(reload(model, num_classes=5), model, x)
    assert not caplog.text
    for overrides, width in [({"num_classes": 3}, 3), ({"new_head": True}, 5)]:
        new = reload(model, **overrides)
        assert (new(x).shape, new.labels) == ((2, width), None)
        assert 0 < new.head.weight.std() < 0.05
        assert f"untrained head of {width}" in caplog.text
        torch.testing.assert_close(new.embed(x), model.embed(x))
    torch.testing.assert_close(reload(model, num_classes=0)(x), model.embed(x))


@pytest.mark.parametrize(("make", "rows"), [(tiny_swin, 21841), (tiny_vit, 21843)])
def test_a_22k_head_is_cut_to_1k(reload, make, rows):
    model, x = make(num_classes=rows), images(32)
    cut = reload(model, num_classes=1000)
    assert cut.label_ids == tuple(ImageNetInfo().label_names())
    row_of = {synset: row for row, synset in enumerate(ImageNetInfo("imagenet-21k-goog").label_names())}
    known = [index for index, synset in enumerate(cut.label_ids) if synset in row_of]
    torch.testing.assert_close(cut(x)[:, known], model(x)[:, [row_of[cut.label_ids[index]] for index in known]])
    # Entries of the authors' map22kto1k.txt.
    torch.testing.assert_close(cut(x)[:, [0, 849, 851, 999]], model(x)[:, [359, 11137, 11168, 21817]])
    assert (len(known), cut.labels[850]) == (999, "teddy")
    assert (cut(x)[:, 850] < cut(x).amax(1)).all()


@pytest.mark.parametrize("make", [tiny_swin, tiny_vit])
def test_a_22k_head_in_sorted_order_is_cut_by_its_synsets(reload, make):
    model, x = make(num_classes=21841), images(32)
    model.labels = tuple(ImageNetInfo("imagenet-22k").label_names())
    torch.testing.assert_close(reload(model, num_classes=1000)(x)[:, [0, 849, 999]], model(x)[:, [359, 11136, 21815]])


def test_a_mean_and_std_for_values_up_to_255_are_refused(reload):
    for overrides in {"mean": (123.675, 116.28, 103.53)}, {"std": 58}:
        with pytest.raises(UsageError, match="by 255"):
            reload(tiny_swin(), **overrides)


@pytest.mark.parametrize("channels", [1, 2, 4, 7])
def test_channels_are_adapted_as_in_timm(reload, caplog, channels):
    model = tiny_swin()
    new = reload(model, in_channels=channels)
    torch.testing.assert_close(new.patch_embed.proj.weight, adapt_input_conv(channels, model.patch_embed.proj.weight))
    assert len(new.preprocessing.mean) == len(new.preprocessing.std) == channels
    assert f"from 3 to {channels} channels" in caplog.text


def test_a_new_window_resizes_the_tables_bicubically(tmp_path, caplog):
    state, peer = peers.timm_swin().state_dict(), peers.timm_swin(img_size=96, window_size=12)
    model = swinkit.load(saved(state, tmp_path / "a.pth"), window=12, size=96)
    for key in [key for key in state if "table" in key]:
        side = 11 if key.startswith("layers.2") else 23
        table = torch.nn.functional.interpolate(state[key].T.reshape(1, -1, 7, 7), side, mode="bicubic")
        state[key] = table.reshape(-1, side**2).T
    peer.load_state_dict(state)
    assert_same_logits(model, peer, images(96))
    assert "from windows (4, 4, 4) to (12, 12, 6)" in caplog.text
    assert swinkit.load(tmp_path / "a.pth", window=12).config.window == (12, 12, 12)


def test_a_v2_model_that_knows_its_window_is_adapted(tmp_path, reload):
    old, peer = peers.timm_swin(2), peers.timm_swin(2, window_size=8, pretrained_window_sizes=(4, 4, 4))
    peer.load_state_dict(old.state_dict())
    model = reload(swinkit.load(saved(old.state_dict(), tmp_path / "a.pth"), window=4), window=8, size=64)
    assert_same_logits(model, peer, images(64))
    assert reload(model, window=8).config == model.config


@pytest.mark.parametrize("distilled", [False, True])
def test_resized_positions_match_timm(tmp_path, caplog, distilled):
    state, peer = peers.timm_vit(distilled).state_dict(), peers.timm_vit(distilled, img_size=(16, 56))
    model = swinkit.load(saved(state, tmp_path / "a.pth"), heads=3, size=(16, 56))
    peer.load_state_dict(timm.models.vision_transformer.checkpoint_filter_fn(state, peer))
    assert_same_logits(model, peer, images(16, 56))
    assert (model.preprocessing.size, model.preprocessing.resize) == ((16, 56), 18)
    assert "from a grid of 4 x 4 to 2 x 7" in caplog.text


def test_overrides_that_change_no_weights(reload):
    model = reload(tiny_swin(), mean=0.5, std=[1, 2, 3], drop_path=0.3, dropout=0.1, keep_shift=True, window=None)
    assert (model.preprocessing.mean, model.preprocessing.std) == ((0.5, 0.5, 0.5), (1, 2, 3))
    block = model.stages[1].blocks[1]
    assert (block.drop_path, block.dropout, block.attn.window.keep_shift) == (0.3, 0.1, True)


@pytest.mark.parametrize(
    ("make", "overrides", "message"),
    [
        (tiny_swin, {"num_class": 3}, "Did you mean 'num_classes'"),
        (tiny_swin, {"img_size": 3}, "Did you mean 'size'"),
        (tiny_swin, {"num_classes": -1}, "num_classes takes whole numbers from 0"),
        (tiny_swin, {"num_classes": 10**12}, "at most"),
        (tiny_swin, {"in_channels": "3"}, "in_channels takes whole numbers"),
        (tiny_swin, {"size": 0}, "size takes whole numbers from 1"),
        (tiny_swin, {"window": (4, 4, 4)}, "one number or 2"),
        (tiny_swin, {"window": 10**5}, "at most"),
        (tiny_swin, {"pretrained_window": 4}, "Only Swin V2"),
        (tiny_swin, {"std": 0}, "above 0"),
        (tiny_swin, {"mean": (1, 2)}, "one number or 3"),
        (tiny_swin, {"drop_path": 1}, "below 1"),
        (tiny_vit, {"heads": 4}, "made with heads 3"),
        (tiny_vit, {"window": 4}, "no windows"),
    ],
)
def test_an_invalid_override_is_refused(reload, make, overrides, message):
    with pytest.raises(UsageError, match=message):
        reload(make(), **overrides)
