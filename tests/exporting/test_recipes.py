"""The manual's programs that need no swinkit give what `predict` does. test_export_dense.py has the dense tasks'."""

import json
import subprocess
import sys

import imagecodecs
import numpy as np
import onnx
import pytest
import tifffile
import torch
from exported_files import recipe, run_recipe
from helpers import tiny_swin
from image_files import picture
from PIL import Image

import swinkit

COUNTS = [[300, 3500], [200, 3000], [100, 3900]]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root, rgb = tmp_path_factory.mktemp("recipes"), picture(48, 70)
    torch.manual_seed(0)
    model = tiny_swin(depths=(1,), heads=(2,), window=(4,))
    model.labels = tuple("abcde")
    swinkit.export(model, root / "model.onnx", size=(24, 32), batch_size=1)

    (images := root / "images").mkdir()
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(rgb).save(images / "turned.jpg", exif=turned)
    Image.fromarray(np.dstack((rgb, np.where(rgb[..., 0] > 99, 255, 0).astype(np.uint8)))).save(images / "clear.png")
    Image.fromarray(rgb[..., 0]).save(images / "grey.png")
    counts = rgb.astype(np.uint16) * 15 + 1
    Image.fromarray(counts[..., 0]).save(images / "12-bit.png")
    Image.fromarray(counts[..., 0] << 2).save(images / "shifted.png")
    tifffile.imwrite(images / "16-bit.tif", counts[..., 0] * 17, byteorder=">")
    (images / "colour.png").write_bytes(imagecodecs.png_encode(counts))
    return root


@pytest.mark.parametrize(
    "steps",
    [
        {},
        {"resize": None, "interpolation": "bilinear", "raw_integers": True},
        {"ranges": COUNTS, "value_type": "integer"},
        {"ranges": COUNTS},
        {"ranges": [[20, 200]] * 3, "value_type": "8-bit"},
        {"ranges": [[20, 200]] * 3, "value_type": "8-bit", "other_ranges": {"integer": COUNTS}},
        {"bands": [1]},
    ],
    ids=json.dumps,
)
def test_a_classifier_on_each_kind_of_image(files, tmp_path, steps):
    file, path = onnx.load(files / "model.onnx"), tmp_path / "changed.onnx"
    entry = next(entry for entry in file.metadata_props if entry.key == "preprocessing")
    entry.value = json.dumps(json.loads(entry.value) | steps)
    onnx.save(file, path)
    for result in swinkit.predict(path, files / "images", scores=True):
        scores = run_recipe("classifier", path, result.path)["scores"]
        np.testing.assert_allclose(scores, list(result.scores.values()), atol=1e-4, err_msg=result.path)


def test_a_file_that_pillow_would_cut_to_8_bits_is_refused(files, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", picture().astype(np.uint16) * 16, photometric="rgb")
    with pytest.raises(ValueError, match="another reader"):
        run_recipe("classifier", files / "model.onnx", tmp_path / "a.tif")


def test_it_imports_neither_torch_nor_swinkit(files):
    model, image = files / "model.onnx", files / "images/turned.jpg"
    program = recipe("classifier", model, image) + "import sys; assert not {'torch', 'swinkit'} & set(sys.modules)"
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.split()[0] == next(swinkit.predict(model, image)).labels[0].label


@pytest.mark.slow
def test_a_regressor_of_one_channel(files, tmp_path):
    model, path = tiny_swin(num_classes=2, in_channels=1, depths=(1,), heads=(2,), window=(4,)), tmp_path / "r.onnx"
    model.task, model.labels = "regress", ("age", "weight")
    swinkit.export(model, path, size=32, batch_size=1)
    for result in swinkit.predict(model, files / "images"):
        assert run_recipe("regressor", path, result.path)["values"] == pytest.approx(result.values, abs=2e-3)
