"""The manual's Python examples run, its commands parse, and its links lead somewhere."""

import functools
import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy
import pytest
import torch
import typer
from helpers import tiny_swin, tiny_vit
from image_files import picture
from PIL import Image
from tiny_detectors import tiny_detector
from training_helpers import write_folders

import swinkit
from swinkit.cli import app
from swinkit.weights import hub, imagenet, loading, sources
from swinkit.weights.checkpoint import Checkpoint

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def blocks(page, languages):
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.M | re.S)


@pytest.fixture
def workspace(tmp_path, monkeypatch, request):
    """The files that the examples name. Random weights stand in for those that would be downloaded."""
    page = getattr(request.node, "callspec", None) and request.node.callspec.params.get("page")
    narrowed = {"width": 12, "size": 32} if page == "training.md" else {}  # its examples train

    @functools.cache
    def untrained(name):
        checkpoint = Checkpoint.from_model(swinkit.create(name, **narrowed))
        return replace(checkpoint, labels=imagenet.names()) if checkpoint.config.num_classes == 1000 else checkpoint

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading, "_read_preset", lambda name, overrides: untrained(name))
    monkeypatch.setattr(hub, "folder", lambda *args, **options: sources.local_folder(tmp_path / "hub"))
    swinkit.save(tiny_vit(), "hub")
    swinkit.save(tiny_detector(masks=True), "runs/det")
    write_folders(tmp_path / "photos", train=(2, 2), val=(1, 1))
    for name in ("a.jpg", "fox.jpg"):
        Image.fromarray(picture(480, 640)).save(name)
    return {"swinkit": swinkit, "torch": torch, "numpy": numpy, "frame": picture()}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] if page == "detectors.md" else [])
        for page in PAGES
        if blocks(page, "python") and page != "export.md"
    ],
)
def test_a_pages_python_runs_from_top_to_bottom(page, workspace):
    if page == "classification.md":
        swinkit.embed(tiny_swin(), "photos", out="vectors.npz")
    if page == "large-images.md":
        swinkit.save(swinkit.create("upernet_swin_t", head_width=8, width=12, depths=(1, 1), size=32), "runs/seg")
    if page == "weights.md":
        swinkit.save(tiny_swin(), "runs/a")
        swinkit.convert(swinkit.create("swin_t", width=12), "swin_base.pth", to="official")
    if page == "runs.md":
        for name in "ab":
            swinkit.train("photos", f"runs/{name}", model=tiny_swin(), epochs=1)
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), workspace)


def test_every_command_shown_has_only_real_flags():
    commands = typer.main.get_command(app).commands
    shown = [text for page in PAGES for text in blocks(page, "sh|bash|console")]
    shown += [recipe.read_text(encoding="utf-8") for recipe in (ROOT / "recipes").glob("*.toml")]
    lines = re.findall(r"(?:^|^\$ |^#   |-m |bin/)swinkit ([a-z].*)", "\n".join(shown), re.M)
    assert {line.split()[0] for line in lines} == set(commands)
    for line in lines:
        name, *words = shlex.split(line.removesuffix("\\"), comments=True)
        flags = {flag for option in commands[name].params for flag in (*option.opts, *option.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= flags, line


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    text = PAGES[page].read_text(encoding="utf-8")
    assert page == "README.md" or f"docs/{page}" in PAGES["README.md"].read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", text):
        name, _, anchor = link.partition("#")
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}, link
