"""DICOM files, against the standard's formulas, pydicom's own processing, and the samples that pydicom ships."""

import io
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import torch
from image_files import picture

from swinkit.data.decoding import decode
from swinkit.data.fitting import fit_input
from swinkit.data.images import UnreadableImage, open_image
from swinkit.data.preprocess import ImageLoader, override_preprocessing
from swinkit.data.readers.dicom import is_unnamed_dicom, patient_id
from swinkit.models import Preprocessing

pydicom = pytest.importorskip("pydicom")

SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"
STORED = picture()[..., 0] * np.uint16(8)
WINDOW = {"WindowCenter": 1000, "WindowWidth": 800}


def dataset(stored=STORED, colours="MONOCHROME2", bits=12, **tags):
    tags = {"SOPClassUID": pydicom.uid.SecondaryCaptureImageStorage, "Modality": "DX"} | tags
    result = pydicom.Dataset()
    result.set_pixel_data(stored, colours, bits)
    result.update(tags)
    return result


def encoded(tags):
    tags.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def shown(tags, preprocessing=None, **overrides):
    loader = ImageLoader(override_preprocessing(preprocessing or Preprocessing(), **overrides))
    return loader.load(encoded(tags))[0].numpy()


def ct(units, intercept=-1024, slope=1, **tags):
    stored = ((units - intercept) / slope).astype(np.int16)
    return dataset(stored, bits=16, Modality="CT", RescaleIntercept=intercept, RescaleSlope=slope, **tags)


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
@pytest.mark.parametrize("colours", ["MONOCHROME1", "MONOCHROME2"])
def test_the_files_first_window_is_applied_after_its_rescale(function, colours):
    tags = {"WindowCenter": [1900, 5], "WindowWidth": [1500, 9], "VOILUTFunction": function}
    image = dataset(colours=colours, RescaleSlope=2, RescaleIntercept=-100, **tags)
    expected = pydicom.pixels.apply_voi_lut(pydicom.pixels.apply_modality_lut(STORED, image), image)
    expected = (expected + 100) / (2 * 4095)
    np.testing.assert_allclose(shown(image), 1 - expected if colours == "MONOCHROME1" else expected, atol=1e-5)


def test_a_table_of_grey_levels():
    table, levels = pydicom.Dataset(), (np.linspace(0, 1, 1000) ** 2 * 4095).astype("<u2")
    table.LUTDescriptor = [1000, 500, 12]
    table.add_new("LUTData", "OW", levels.tobytes())
    image = dataset(VOILUTSequence=[table])
    np.testing.assert_allclose(shown(image), pydicom.pixels.apply_voi_lut(STORED, image) / 4095, atol=1e-5)


@pytest.mark.parametrize("tags", [{}, {"WindowCenter": None, "WindowWidth": None}, WINDOW | {"WindowWidth": 0}])
def test_with_no_usable_window_the_values_span_black_to_white(tags):
    np.testing.assert_allclose(shown(dataset(**tags)), (STORED - STORED.min()) / np.ptp(STORED), atol=1e-6)


def test_a_given_range_is_in_the_modalitys_units_and_replaces_the_window():
    units = STORED.astype(int) - 1000
    np.testing.assert_allclose(
        shown(ct(units, **WINDOW), range=(-160, 240)), ((units + 160) / 400).clip(0, 1), atol=1e-6
    )
    inverted = shown(dataset(colours="MONOCHROME1", **WINDOW), range=(0, 2000))
    np.testing.assert_allclose(inverted, 1 - (STORED / 2000).clip(0, 1), atol=1e-6)


def test_a_model_trained_on_ct_shows_equal_units_alike_whatever_a_file_asks():
    units = STORED.astype(int) - 1000
    windows = [{"WindowCenter": 40.5, "WindowWidth": 401}, {"WindowCenter": 100.5, "WindowWidth": 401}]
    rule = fit_input([encoded(ct(units, **window)) for window in windows])
    assert (rule.value_type, rule.ranges) == ("hounsfield", ((-160, 300),) * 3)
    model = rule.apply_to(Preprocessing())
    for image in ct(units), ct(units, 0, **WINDOW), ct(units, -2000, 0.5):
        np.testing.assert_allclose(shown(image, model), ((units + 160) / 460).clip(0, 1), atol=1e-6)


def test_a_model_trained_on_x_rays_follows_each_files_window():
    rule = fit_input([encoded(dataset(**WINDOW))])
    assert (rule.value_type, rule.ranges) == ("windowed", None)
    brighter = dataset(STORED + 1000, WindowCenter=2000, WindowWidth=800)
    np.testing.assert_allclose(shown(brighter, rule.apply_to(Preprocessing())), shown(dataset(**WINDOW)), atol=1e-6)


def test_monochrome1_equals_its_twin_under_measured_ranges():
    model = fit_input([encoded(dataset())]).apply_to(Preprocessing())
    assert np.array_equal(shown(dataset(4095 - STORED, "MONOCHROME1"), model), shown(dataset(), model))


def test_padding_is_no_data():
    stored = STORED.astype(np.int16)
    stored[:10] = -2000
    image = dataset(stored, bits=16, Modality="CT", RescaleIntercept=-1024, RescaleSlope=1)
    image.add_new("PixelPaddingValue", "SS", -2000)
    assert fit_input([encoded(image)]).ranges[0][0] > -1024
    assert ImageLoader(Preprocessing()).read(encoded(image)).missing.sum(1).tolist() == [56] * 10 + [0] * 30


def test_an_enhanced_file_nests_its_rescale_and_window():
    group, rescale, window = (pydicom.Dataset() for _ in range(3))
    rescale.update(tags := {"RescaleSlope": 2, "RescaleIntercept": -900})
    window.update(WINDOW)
    group.PixelValueTransformationSequence, group.FrameVOILUTSequence = [rescale], [window]
    assert np.array_equal(shown(dataset(SharedFunctionalGroupsSequence=[group])), shown(dataset(**tags, **WINDOW)))


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("syntax", ["JPEGLosslessSV1", "JPEGLSLossless", "JPEG2000Lossless", "HTJ2KLossless"])
def test_lossless_compression_gives_the_stored_values(syntax, signed):
    stored = STORED.astype(np.int16) - 1000 if signed else STORED
    image, bits = dataset(stored), stored.view(np.uint16) & 4095
    frame = {
        "JPEGLosslessSV1": lambda: imagecodecs.jpeg8_encode(bits, lossless=True, bitspersample=12),
        "JPEGLSLossless": lambda: imagecodecs.jpegls_encode(bits),
        "JPEG2000Lossless": lambda: imagecodecs.jpeg2k_encode(stored, codecformat="j2k", bitspersample=12),
        "HTJ2KLossless": lambda: imagecodecs.htj2k_encode(stored, reversible=True),
    }[syntax]()
    image.PixelData, image.file_meta.TransferSyntaxUID = (
        pydicom.encaps.encapsulate([frame]),
        getattr(pydicom.uid, syntax),
    )
    assert np.array_equal(decode(encoded(image)).pixels[..., 0], stored)
    image.Rows = 2
    with pytest.raises(UnreadableImage):
        decode(encoded(image))


@pytest.mark.parametrize("variant", ["RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless", "padded"])
def test_pydicoms_copies_of_one_scan_agree(variant):
    loader = ImageLoader(Preprocessing())
    assert torch.equal(loader.load(SAMPLES / f"MR_small_{variant}.dcm"), loader.load(SAMPLES / "MR_small.dcm"))


@pytest.mark.parametrize(
    "variant", ["jpeg_gdcm", "jpeg_dcmtk", "dcmtk_+eb+cr", "gdcm_KY", "jls_lossy_line", "rle_16bit"]
)
def test_pydicoms_copies_of_one_colour_picture_agree(variant):
    loader = ImageLoader(Preprocessing(mean=(0, 0, 0), std=(1, 1, 1)))
    found, expected = (loader.prepare(SAMPLES / f"SC_rgb_{name}.dcm") for name in (variant, "rle"))
    assert (found - expected).abs().mean() < 0.02


@pytest.mark.parametrize(
    ("name", "reason"), [("rtdose", "holds 15 frames"), ("rtplan", "holds no image"), ("MR_truncated", "cut off")]
)
def test_what_is_not_one_whole_image_is_refused(name, reason):
    with pytest.raises(UnreadableImage, match=reason):
        decode(SAMPLES / f"{name}.dcm")


@pytest.mark.parametrize("name", ["J2K_pixelrep_mismatch", "693_J2KI", "examples_jpeg2k"])
def test_jpeg_2000_agrees_with_pydicoms_own_decoding(name):
    with open_image(SAMPLES / f"{name}.dcm") as reader:
        assert np.array_equal(reader.read_raw()[0].squeeze(), pydicom.dcmread(reader.path).pixel_array)


def test_one_bit_is_black_and_white():
    assert ImageLoader(Preprocessing()).load(SAMPLES / "liver_1frame.dcm").unique().tolist() == [0, 1]


def test_files_named_as_scanners_name_them(tmp_path):
    content = encoded(dataset(PatientID="P 7"))
    for name in "IM0001", "1.2.840.1136", "DICOMDIR", "a.txt":
        (tmp_path / name).write_bytes(content)
    (tmp_path / "README").write_text("words")
    dataset(PatientID="").save_as(tmp_path / "with_meta", enforce_file_format=True)
    bare = dataset(PatientID="8")
    del bare.file_meta
    bare.save_as(tmp_path / "bare", implicit_vr=True, little_endian=True)
    found = {path.name: patient_id(str(path)) for path in tmp_path.iterdir() if is_unnamed_dicom(str(path))}
    assert found == {"IM0001": "P 7", "1.2.840.1136": "P 7", "with_meta": None, "bare": "8"}
    assert np.array_equal(decode(tmp_path / "bare").pixels[..., 0], STORED)
