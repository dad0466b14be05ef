"""Masks of scenes, which are read and written by windows."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scene_files import Brightest, bright_bands, trained_on, write_map

import swinkit
from swinkit.data import scenes
from swinkit.data.windows import WindowedImage
from swinkit.tasks.segment import inference, prediction

rasterio = pytest.importorskip("rasterio")


def test_a_scene_is_never_held_whole_and_its_gaps_are_skipped(tmp_path, monkeypatch):
    image, truth = bright_bands(size=(600, 900))
    image[:, 450:], truth[:, 450:] = 0, 255
    model, reads, tiles, load = Brightest(), [], [], WindowedImage.load
    model.register_forward_pre_hook(lambda _, inputs: tiles.extend(inputs[0]))
    monkeypatch.setattr(WindowedImage, "load", lambda self, window: reads.append(window) or load(self, window))
    monkeypatch.setattr(scenes, "READ_VALUES", 3 * 50_000)
    monkeypatch.setattr(inference, "MAX_BUFFERED_SCORES", 500_000)
    (result,) = swinkit.predict(model, write_map(tmp_path / "a.tif", image, nodata=0), out=tmp_path / "out", tile=128)
    with rasterio.open(result.mask) as mask:
        assert np.array_equal(mask.read(1), truth)
    assert np.array_equal(result.array, np.where(truth == 255, -1, truth))
    assert max(window.height * window.width for window in reads) <= 50_000
    assert all(tile.any() for tile in tiles)


def test_a_huge_plain_image_gets_a_tiff_and_its_result_stays_small(tmp_path, monkeypatch):
    monkeypatch.setattr(prediction, "MAX_PIXELS", 1000)
    monkeypatch.setattr(prediction, "MAX_PACKED_BYTES", 10)
    image, truth = bright_bands(size=(300, 40))
    (result,) = swinkit.predict(Brightest(), image, out=tmp_path)
    assert result.array is None and result.pixels["1"] == (truth == 1).sum()
    with pytest.warns(rasterio.errors.NotGeoreferencedWarning), rasterio.open(result.mask) as mask:
        assert np.array_equal(mask.read(1), truth)


def test_probabilities_are_a_raster_on_the_same_ground(tmp_path):
    image, _ = bright_bands(size=(300, 270))
    image[:9] = 0
    model, path = Brightest(labels=("sand", "grass", "water")), write_map(tmp_path / "a.tif", image, nodata=0)
    (result,) = swinkit.predict(model, path, out=tmp_path / "out", probabilities=True, tile=128)
    expected = (torch.tensor(image) / 255).softmax(2).permute(2, 0, 1).numpy()
    expected[:, :9] = np.nan
    with rasterio.open(result.to_dict()["probabilities"]) as raster, rasterio.open(path) as source:
        np.testing.assert_allclose(raster.read(), expected, atol=1e-5)
        assert (raster.crs, raster.transform, raster.descriptions) == (source.crs, source.transform, model.labels)
    with pytest.raises(ValueError, match="--out"):
        list(swinkit.predict(model, path, probabilities=True))


def test_a_finer_map_is_shrunk_for_the_model_and_its_mask_is_not(tmp_path):
    image, truth = (each.repeat(4, 0).repeat(4, 1) for each in bright_bands(size=(70, 90)))
    model, inputs = Brightest(), []
    model.preprocessing = replace(model.preprocessing, scale=trained_on("maps", metres=2))
    model.register_forward_pre_hook(lambda _, x: inputs.append(x[0].shape[2:]))
    (result,) = swinkit.predict(model, write_map(tmp_path / "a.tif", image), tile=0)
    assert inputs == [(70, 90)] and (result.array == truth).mean() > 0.98


@pytest.mark.parametrize("room", [100, 20_000])
def test_a_full_disk_is_reported_and_leaves_no_raster(tmp_path, full_disk, room):
    path = write_map(tmp_path / "a.tif", np.random.default_rng(0).integers(256, size=(600, 600, 3), dtype=np.uint8))
    with full_disk(room), pytest.raises(swinkit.SwinkitError, match="File too large"):
        swinkit.predict(Brightest(), path, out=tmp_path / "out", tile=0)
    assert not list(tmp_path.glob("out/**/*.tif"))


def test_a_file_that_cannot_be_written_fails_only_its_image(tmp_path):
    (tmp_path / "image-1.mask.png" / "mine").mkdir(parents=True)
    first, second = swinkit.predict(Brightest(), [bright_bands()[0]] * 2, out=tmp_path, overwrite=True)
    assert "could not write" in first.error and second.error is None


def test_a_map_at_the_resolution_of_training_is_tiled_and_the_log_says_so(tmp_path, caplog):
    (image, truth), model = bright_bands(), Brightest()
    model.preprocessing = replace(model.preprocessing, scale=trained_on("maps", metres=0.5))
    with caplog.at_level("INFO", "swinkit"):
        (result,) = swinkit.predict(model, write_map(tmp_path / "a.tif", image))
    assert np.array_equal(result.array, truth) and "kept at its resolution and cut into tiles of 32 x 32" in caplog.text
