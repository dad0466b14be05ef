"""Segmenters and detectors as ONNX files."""

import numpy as np
import pytest
import torch
from exported_files import RUNTIMES, run_file, run_recipe
from helpers import randomise, tiny_swin, tiny_vit
from image_files import picture
from mask_files import NAMES, write_scenes
from PIL import Image
from shapes import write_coco
from tiny_detectors import tiny_detector

import swinkit
from swinkit.models import Preprocessing, SwinConfig
from swinkit.models.heads.upernet import UperNet, UperNetConfig

pytestmark = pytest.mark.slow


def write_8_and_16_bits(folder):
    Image.fromarray(picture(44, 60)).save(folder / "8.png")
    Image.fromarray(picture(44, 60)[..., 0].astype(np.uint16) * 15).save(folder / "16.png")
    return [folder / "8.png", folder / "16.png"]


@pytest.mark.parametrize("backbone", [tiny_swin, tiny_vit])
def test_a_segmenter_takes_any_size_and_matches_the_source_model(backbone, tmp_path):
    config = UperNetConfig(backbone=backbone().config.headless(), num_classes=3, width=12, auxiliary_width=8)
    model, path = randomise(UperNet(config)).eval(), tmp_path / "model.onnx"
    model.labels, model.preprocessing = NAMES, Preprocessing(size=(32, 32), resize=None)
    with torch.no_grad():  # or one class would win everywhere
        x = swinkit.transform(model)(Image.fromarray(picture(44, 60)))
        model.classifiers()[0].bias -= model(x[None]).mean((0, 2, 3))
    swinkit.export(model, path)
    data = write_scenes(tmp_path / "data")
    expected = swinkit.evaluate(model, data, ignore_index=9)
    for runtime in RUNTIMES:
        run = run_file(path, runtime)
        for shape in [(1, 3, 9, 11), (2, 3, 75, 41)]:
            x = torch.randn(shape)
            logits = model(x)
            torch.testing.assert_close(run(x)[0], logits, atol=1e-4 * logits.abs().max().item(), rtol=0)
        actual = swinkit.evaluate(path, data, ignore_index=9, runtime=runtime)
        assert 0 < actual["miou"] == pytest.approx(expected["miou"], abs=1e-3)
        loaded, image = swinkit.load(path, runtime=runtime), picture(70, 90)
        for options in {}, {"tile": 48}, {"tile": 0}, {"resize": 40}, {"scales": (0.5, 1), "flip": True}, {"size": 40}:
            ours, theirs = (next(swinkit.predict(each, image, **options)).array for each in (model, loaded))
            assert (ours == theirs).mean() > 0.99, options
    for result in swinkit.predict(model, write_8_and_16_bits(tmp_path), tile=0):
        assert len(result.pixels) > 1
        assert (run_recipe("segmenter", path, result.path)["mask"] == result.array).mean() > 0.99


@pytest.mark.parametrize(
    ("head", "masks", "fields"),
    [
        ("atss", False, {"min_stride": 4, "box_convs": 1}),
        ("rcnn", True, {"box_convs": 1, "pad_multiple": 16, "roi_samples": 0, "clamp_shrinking": True}),
        ("sparse-rcnn", False, {"box_layers": 0}),
    ],
)
def test_a_detector_matches_the_source_model(head, masks, fields, tmp_path):
    # Tracing takes seconds for each pyramid level, so there are only two stages and one level added by the neck.
    backbone = SwinConfig(width=8, depths=(1, 1), heads=(1, 1), window=(4, 4))
    model = tiny_detector(head, masks, backbone, num_classes=3, max_stride=16, **fields)
    model, path = model.eval(), tmp_path / "model.onnx"
    with torch.no_grad():  # fresh scores are all alike, so rounding would decide their order
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1 and not name.startswith(("backbone", "head.proposal_boxes")):
                parameter.normal_(std=parameter[0].numel() ** -0.5)
    model.labels, model.preprocessing = ("green", "blue", "red"), Preprocessing(size=(64, 96), resize=None)
    swinkit.export(model, path)
    images = write_coco(tmp_path / "data", val=3) / "val"
    scores = sorted(
        box.score for result in swinkit.predict(model, images, min_score=0, max_detections=20) for box in result.boxes
    )
    between_two = sum(scores[len(scores) // 2 :][:2]) / 2
    x = torch.randn(1, 3, 64, 96)
    for runtime in RUNTIMES:
        assert len(run_file(path, runtime)(x)[0]) == len(model(x)[0]["scores"])  # given only the image
        loaded = swinkit.load(path, runtime=runtime)
        for most in 3, 25:  # the config's limit is 10
            counts = [len(each(x, min_score=0, max_detections=most)[0]["scores"]) for each in (loaded, model)]
            assert counts == [most, most]
        for options in (
            {},
            {"min_score": 0.01, "max_detections": 5},
            {"min_score": between_two},
            {"min_score": between_two, "size": (48, 64)},
            {"min_score": between_two, "tile": 64, "resize": 80},
        ):
            expected = list(swinkit.predict(model, images, **options))
            assert not options or any(result.boxes for result in expected)
            for ours, theirs in zip(expected, swinkit.predict(loaded, images, **options), strict=True):
                assert [box.label for box in theirs.boxes] == [box.label for box in ours.boxes]
                rows = [[(*box.xyxy, 100 * box.score) for box in result.boxes] for result in (theirs, ours)]
                np.testing.assert_allclose(*rows, atol=0.05)
                assert [box.mask for box in theirs.boxes] == [box.mask for box in ours.boxes]

    # At the model's own size, since another library's rounding in a resize would reorder random scores.
    Image.fromarray(picture(64, 96)).save(tmp_path / "8.png")
    Image.fromarray(picture(32, 48)[..., 0].astype(np.uint16) * 15).save(tmp_path / "16.png")
    for image in tmp_path / "8.png", tmp_path / "16.png":
        (result,) = swinkit.predict(model, image, min_score=between_two)
        found = run_recipe("detector", path, image, between_two)
        assert len(result.boxes) > 2 and found["classes"].tolist() == [box.index for box in result.boxes]
        np.testing.assert_allclose(found["boxes"], [box.xyxy for box in result.boxes], atol=0.05)
        if masks:
            assert np.not_equal(found["masks"], [box.mask_array() for box in result.boxes]).mean() < 1e-3
