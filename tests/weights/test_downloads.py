"""Presets that are files on a web server. The server here is a local one."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants
from openmmlab_files import source_model, write

import swinkit
from swinkit import SwinkitError
from swinkit.weights import PRESETS, downloads

NAME = "mask_rcnn_swin_t_coco"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, is_moved = self.server, self.path.startswith("/releases")  # GitHub redirects to its storage
        server.downloads += not is_moved
        self.send_response(302 if is_moved else server.status)
        self.send_header(*("Location", "/file") if is_moved else ("Content-Length", len(server.body) + server.missing))
        self.end_headers()
        self.wfile.write(b"" if is_moved else server.body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.body, server.missing, server.downloads = 200, write(tmp_path / "a.pth").read_bytes(), 0, 0
        server.url, server.cache = f"http://127.0.0.1:{server.server_port}/releases/a.pth", tmp_path / "cache"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(server.cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setitem(PRESETS, NAME, replace(PRESETS[NAME], source=server.url))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_preset_is_downloaded_once_and_then_opens_offline(server, monkeypatch):
    with ThreadPoolExecutor(3) as pool:
        (path,) = set(pool.map(downloads.fetch, [server.url] * 3))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model = swinkit.load(NAME)
    assert (model.config, model.source, server.downloads) == (source_model("rcnn").config, path, 1)
    assert (
        swinkit.load(NAME, keep_head=False).config == swinkit.load(NAME, num_classes=0).config == model.config.backbone
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [({"status": 404}, "404"), ({"missing": 10}, "closed early"), ({"body": b"<html>Log in</html>"}, "not a PyTorch")],
)
def test_a_failed_download_leaves_nothing_and_can_be_tried_again(server, monkeypatch, fault, message):
    with (
        monkeypatch.context() as patch,
        pytest.raises(SwinkitError, match=f"Could not download {server.url}.*{message}"),
    ):
        for name, value in fault.items():
            patch.setattr(server, name, value)
        swinkit.load(NAME)
    assert not [path for path in (server.cache / "swinkit").iterdir() if path.suffix != ".lock"]
    assert swinkit.load(NAME).labels == source_model("rcnn").labels


def test_a_preset_opens_whatever_its_files_config_says(server, tmp_path):
    server.body = write(tmp_path / "b.pth", settings={"model.neck.a_forks_setting": 1}).read_bytes()
    model = swinkit.load(NAME)
    assert (model.labels, model.preprocessing) == (source_model("rcnn").labels, PRESETS[NAME].preprocessing)


def test_a_full_disk_and_offline_mode_are_named(server, monkeypatch, full_disk):
    with full_disk(1000), pytest.raises(SwinkitError, match="Could not write"):
        swinkit.load(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SwinkitError, match="HF_HUB_OFFLINE"):
        swinkit.load(NAME)
    assert server.downloads == 1
