import re

import pytest
from training_helpers import save_model, write_folders

from swinkit.cli import main
from swinkit.tasks.options import OPTIONS, read_config


def status(*args):
    with pytest.raises(SystemExit) as stopped:
        main(["train", *map(str, args)])
    return stopped.value.code


def test_help_shows_every_option_in_its_panel(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert status("--help") == 0
    panels = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out).split("╭─ ")
    for name, option in OPTIONS.items():
        [panel] = [text for text in panels if text.startswith(option.title)]
        assert f"--{name.replace('_', '-')} " in panel


def test_flags_override_the_config_and_mistakes_set_the_exit_status(tmp_path, capsys):
    data, run = write_folders(tmp_path / "data", all=(5, 5)), tmp_path / "[red]run"
    (tmp_path / "a.toml").write_text("epochs = 9\nscratch = true\nmixup = 0.3")
    flags = "--epochs 1 --no-scratch --size 16x24 --window 2,4 --range 0 200 --class-weights blue=2 --device cpu"
    model = save_model(tmp_path / "model")
    assert status(data, "--out", run, "--model", model, "--config", tmp_path / "a.toml", *flags.split()) == 0
    options = read_config(run / "config.toml")
    assert (options.epochs, options.scratch, options.mixup, options.size) == (1, False, 0.3, (16, 24))
    assert (options.window, options.range, options.class_weights) == ((2, 4), (0, 200), {"blue": 2})
    out, err = capsys.readouterr()
    assert not out and f"Report: {run}" in err

    assert status(data, "--out", run, "--resume") == 0
    assert status(data, "--out", run) == 2
    assert status(data, "--out", tmp_path / "b", "--lr", "-1") == 2
    assert status(data, "--out", tmp_path / "b", "--model", run, "--metric", "top_1") == 2
    assert status(tmp_path / "absent", "--out", tmp_path / "b") == 1
    assert "Did you mean 'top1'" in capsys.readouterr().err
    assert not (tmp_path / "b").exists()
