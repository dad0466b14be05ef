import io
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from helpers import tiny_swin
from image_files import touch, write_images

import swinkit
from swinkit.cli import main

ODD_NAME = os.fsdecode(b"data/cat/[red]\x1b[2J\xff.png")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    model = tiny_swin()
    model.labels = ("cat", "dog", "[bold]eel", "fox", "gnu")
    swinkit.save(model, tmp_path / "model")
    monkeypatch.chdir(write_images(tmp_path, [ODD_NAME, "data/cat/a.png", "data/dog/a.png", "data/dog/b.png"]))


@pytest.fixture
def run(capsys):
    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return stop.value.code, *capsys.readouterr()

    return run


def test_predict_json_prints_one_line_per_image(run, tmp_path):
    (tmp_path / "data/dog/c.png").touch()
    status, out, err = run("predict data --model model --json --top-k 2 --size 24x40 --range 10 200 --mean 0.2")
    results = swinkit.predict("model", "data", top_k=2, size=(24, 40), range=(10, 200), mean=0.2)
    lines = [json.loads(line) for line in out.splitlines()]
    assert lines == [result.to_dict() for result in results]
    assert [list(label) for label in lines[0]["labels"]] == [["label", "index", "score"]] * 2
    assert (lines[0]["path"], lines[-1]) == (ODD_NAME, {"path": "data/dog/c.png", "error": "the file is empty"})
    assert status == 1 and "data/dog/c.png: the file is empty" in err
    assert lines != [r.to_dict() for r in swinkit.predict("model", "data", top_k=2, size=(24, 40), range=(10, 200))]


def test_predict_escapes_markup_and_control_characters_in_names(run, tmp_path):
    status, out, _ = run("predict data --model model --csv t.csv --out pictures")
    assert status == 0 and "[red]\\x1b[2J\\udcff.png" in out and "%  [bold]eel" in out
    assert len((tmp_path / "t.csv").read_text().splitlines()) == 5
    assert len(list((tmp_path / "pictures").rglob("*.png"))) == 4


def test_a_line_break_in_a_name_cannot_pass_for_another_message(run, tmp_path):
    (tmp_path / "data/b\nerror: fake.png").touch()
    assert "error: data/b\\nerror: fake.png: the file is empty" in run("predict data --model model")[2].splitlines()


def test_each_way_to_read_the_data_gets_a_line(run, tmp_path):
    names = [f"{pet}/{index}.png" for pet in ("cat", "dog") for index in range(3)]
    touch(tmp_path / "pets", names)
    (tmp_path / "pets/t.csv").write_text("path,label\n" + "".join(f"{name},{name[4]}\n" for name in names))
    assert "Choose one:\n  --layout folders" in run("check pets")[2]


def test_a_list_on_standard_input_and_all_the_scores(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(os.fsencode(f"data/dog\n{ODD_NAME}\n"))))
    status, out, _ = run("predict --list - --model model --json --scores")
    lines = [json.loads(line) for line in out.splitlines()]
    assert (status, [line["path"] for line in lines]) == (0, ["data/dog/a.png", "data/dog/b.png", ODD_NAME])
    assert lines[0]["scores"] == {label["label"]: label["score"] for label in lines[0]["labels"]}


def test_embed_writes_an_archive_and_overwrites_only_when_asked(run):
    assert run("embed data gone.png --model model --out e.npz")[0] == 1
    assert np.load("e.npz")["vectors"].shape == (4, 32)
    assert run("embed data/dog --model model --out e.npz")[0] == 2
    assert run("embed data/dog --model model --out e.npz --overwrite")[0] == 0
    assert np.load("e.npz")["paths"].tolist() == ["data/dog/a.png", "data/dog/b.png"]


@pytest.mark.parametrize("command", ["eval data --model model", "check data"])
def test_reports_as_json_and_as_text(run, tmp_path, command):
    expected = swinkit.check("data") if "check" in command else swinkit.evaluate("model", "data")
    status, out, _ = run(f"{command} --json")
    assert (status, json.loads(out)) == (0, expected)
    (tmp_path / "data/dog/c.png").touch()
    status, out, err = run(command + " --strict" * ("check" in command))
    assert status == 1 and "c.png: the file is empty" in out + err
    assert [line.split()[0] for line in out.splitlines() if line.startswith(("cat", "dog"))] == ["cat", "dog"]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("predict --model model", 2, "Name the images"),
        ("predict data --model model --size big", 2, "not a size"),
        ("predict data --model model --heads a,b", 2, "one number"),
        ("predict data --model model --range 9 1", 2, "range takes"),
        ("predict data --model model --device cuda:99", 2, "no device"),
        ("predict data --model model --out data", 2, "already exists"),
        ("predict data --model model --out data --overwrite", 2, "another folder"),
        ("predict data --model model --csv data --overwrite", 2, "is a folder"),
        ("predict data --model model --csv data/dog/a.png/t.csv", 1, "Could not write"),
        ("eval data --model model --split tset", 2, "Did you mean 'test'"),
        ("eval gone --model model", 1, "does not exist"),
        ("check data/dog/a.png", 1, "Give a folder"),
    ],
)
def test_a_mistake_gives_a_message_and_an_exit_status(run, line, status, message):
    found, out, err = run(line)
    assert (found, out) == (status, "") and message in err


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "swinkit", "predict", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not {"torch", "numpy"} & imported


@pytest.mark.slow
@pytest.mark.parametrize("how", ["closed pipe", "Ctrl-C"])
def test_stopping_early_prints_no_error_and_leaves_only_the_journal(tmp_path, how):
    command = [sys.executable, "-m", "swinkit", "predict", *["data"] * 5000, "--model", "model", "--csv", "t.csv"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it as ignored
    ) as process:
        assert process.stdout.readline().startswith(b"data/cat")
        if how == "Ctrl-C":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 130 if how == "Ctrl-C" else 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "model", "t.csv.partial.jsonl"]
