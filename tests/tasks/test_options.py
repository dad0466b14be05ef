from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swinkit._errors import UsageError
from swinkit.tasks.options import OPTIONS, FlatOptions, read_config

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "no training option 'epoch'. Did you mean 'epochs'"),
        ("learning_rate = 0.1", "Did you mean 'lr'"),
        ("epochs = 2.5", "epochs takes whole numbers, not 2.5"),
        ("epochs = true", "epochs takes whole numbers"),
        ("lr = nan", "lr takes finite numbers"),
        ('lr = "1e-3"', "lr takes finite numbers"),
        ("ema = 1", "ema must be below 1"),
        ('scratch = "no"', "scratch takes true or false"),
        ('augment = "areal"', "one of photo, medical, aerial, none"),
        ("size = [1, 2, 3]", "size takes at most 2 values"),
        ("epochs = 0", "epochs takes whole numbers from 1"),
        ("rand_augment = 11", "rand_augment is at most 10"),
        ("seed = -1", "seed takes whole numbers from 0"),
        ("val_fraction = 1", "val_fraction must be below 1"),
        ("window = []", "window needs more values"),
        ("range = [5, 5]", "range must be"),
        ('class_weights = "cat=-1"', "class_weights must be"),
        ("class_weights = [1, 2]", "class_weights must be"),
        ("model = 3", "model must be"),
        ("[train]\nepochs = 3", "no training option 'train'"),
        ("epochs: 3", r"not UTF-8 TOML.*line 1"),
        ("batch-size = 1\nbatch_size = 2", "set twice"),
    ],
)
def test_a_wrong_config_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(UsageError, match=rf"a\.toml.*{message}"):
        read_config(tmp_path / "a.toml")


def test_a_config_may_have_a_bom_crlf_and_any_letter_case(tmp_path):
    text = "\ufeff# mine\r\n\r\nBatch-Size = 8.0\r\nsize = 96\r\nlr = 1\r\n"
    text += 'optimizer = "AdamW"\r\n[class_weights]\r\n"a b" = 2\r\n'
    (tmp_path / "a.toml").write_bytes(text.encode())
    expected = FlatOptions(batch_size=8, size=(96, 96), lr=1.0, optimizer="adamw", class_weights={"a b": 2.0})
    assert repr(read_config(tmp_path / "a.toml")) == repr(expected)
    assert FlatOptions.parse({"metric": "AUROC", "class_weights": "Balanced"}).given() == {
        "metric": "auroc",
        "class_weights": "balanced",
    }
    with pytest.raises(UsageError, match=r"Could not read .*b\.toml"):
        read_config(tmp_path / "b.toml")


@given(st.text(), st.floats(1e-30, 1e9))
def test_options_survive_a_round_trip_through_toml(tmp_path_factory, name, rate):
    options = FlatOptions.parse({"model": name, "lr": rate, "window": [7, 4], "class_weights": {name: rate}})
    path = tmp_path_factory.getbasetemp() / "written.toml"
    path.write_text(options.to_toml(), encoding="utf-8")
    assert read_config(path) == options


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/*.toml")), ids=lambda path: path.stem)
def test_every_recipe_is_valid_and_names_a_model(recipe):
    assert read_config(recipe).model


def test_every_option_is_in_the_manual():
    manual = (ROOT / "docs/training.md").read_text(encoding="utf-8")
    assert not [name for name in OPTIONS if f"`--{name.replace('_', '-')}" not in manual]
