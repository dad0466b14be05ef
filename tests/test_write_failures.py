"""Wherever a disk fills up, a command says so in one line, and leaves no file that is cut short."""

import shutil
from pathlib import Path

import pytest
from helpers import randomise, tiny_swin
from image_files import picture, write_images
from PIL import Image
from tiny_detectors import tiny_detector

import swinkit
from swinkit.cli import main
from swinkit.models import Preprocessing
from swinkit.models.heads.upernet import UperNet, UperNetConfig


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    root = write_images(
        tmp_path_factory.mktemp("full"), ["data/a/1.png", "data/a/2.png", "data/b/3.png", "data/b/4.png"]
    )
    classifier, detector = tiny_swin(num_classes=2), tiny_detector("atss")
    segmenter = randomise(UperNet(UperNetConfig(backbone=classifier.config.headless(), num_classes=3, width=8)))
    classifier.labels, detector.preprocessing = ("a", "b"), Preprocessing(size=(40, 56), resize=None)
    for name, model in {"classifier": classifier, "segmenter": segmenter, "detector": detector}.items():
        swinkit.save(model, root / name)
    Image.fromarray(picture(128, 128)).save(root / "scene.tif")
    return root


@pytest.mark.parametrize(
    "line",
    [
        "predict data --model classifier --csv out/t.csv --out out/pictures",
        "predict data/a/1.png --model segmenter --out out",
        "predict scene.tif --model segmenter --out out --probabilities",
        "predict data --model detector --min-score 0.09 --annotations out/voc --format voc",
        "embed data --model classifier --out out/v.npz",
        "eval data --model classifier --out out/p.csv",
        "explain data/a/1.png --model classifier --out out",
        "check data --out out",
        "convert --model classifier --to swinkit --out out/m",
        "convert --model classifier --to official --out out/m.pth",
    ],
)
def test_a_full_disk(workspace, monkeypatch, capsys, full_disk, line):
    def run():
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return stop.value.code

    def take_files():
        files = {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
        shutil.rmtree("out", ignore_errors=True)
        return {path: data for path, data in files.items() if not path.name.endswith(".partial.jsonl")}

    monkeypatch.chdir(workspace)
    assert run() == 0
    whole = take_files()
    for size in 0, max(map(len, whole.values())) - 1:
        capsys.readouterr()
        with full_disk(size):
            status = run()
        left, errors = take_files(), [text for text in capsys.readouterr().err.splitlines() if "error:" in text]
        assert status == 1 and len(errors) == 1, errors
        assert errors[0].startswith("error: Could not write") and "File too large" in errors[0]
        assert left.items() <= whole.items()
