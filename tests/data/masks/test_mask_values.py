import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis.extra.numpy import arrays
from mask_files import NAMES, blocks, read_masks, with_palette, write_masks
from PIL import Image, ImageDraw

from swinkit import SwinkitError
from swinkit.data.masks.class_lists import read_class_list
from swinkit.data.masks.decoding import histogram, show_code

BLACK, RED, TEAL, WHITE = (0, 0, 0), (200, 0, 0), (0, 128, 128), (255, 255, 255)
TWO = ("background", "foreground")
TABLE = ["ground 0 0 0", "green 200 0 0", "blue 0 128 128"]


@pytest.mark.parametrize(
    ("values", "names", "ignore", "classes", "meant"),
    [
        ([0, 1, 2], NAMES, None, NAMES, [0, 1, 2]),
        ([0, 2], NAMES, None, NAMES, [0, 2]),
        ([0, 3, 7], None, None, ("0", "3", "7"), [0, 1, 2]),
        ([0, 1], None, None, TWO, [0, 1]),
        ([0, 255], None, None, TWO, [0, 1]),
        ([0, 255], ["land", "road"], None, ("land", "road"), [0, 1]),
        ([0, 255], ["road"], None, ("background", "road"), [0, 1]),
        ([0, 255], ["0, land", "1, road"], None, ("land", "road"), [0, 1]),
        ([0, 1, 255], ["road"], None, ("background", "road"), [0, 1, -1]),
        ([0, 1, 255], None, None, TWO, [0, 1, -1]),
        ([0, 1, 2, 255], NAMES, None, NAMES, [0, 1, 2, -1]),
        ([0, 1, 255], NAMES, 255, NAMES, [0, 1, -1]),
        ([0, 128, 255], NAMES, None, NAMES, [0, 1, 2]),
        ([0, 128, 255], None, None, ("0", "128", "255"), [0, 1, 2]),
        ([0, 128, 255], None, 128, TWO, [0, -1, 1]),
        ([1, 2, 3], NAMES, None, NAMES, [0, 1, 2]),
        ([0, 1, 2, 3], NAMES, 3, NAMES, [0, 1, 2, -1]),
        ([0, 1, 2, 3], NAMES, 0, NAMES, [-1, 0, 1, 2]),
        ([0, 1, 2], ["Unlabelled", *NAMES], 0, NAMES, [-1, 0, 1]),
        ([0, 1, 2], NAMES, 1, ("ground", "blue"), [0, -1, 1]),
        ([5, 7, 9], ["9 a", "5 b", "7 a"], None, ("a", "b"), [1, 0, 0]),
        ([(0, 0, 0), (1, 1, 1), (2, 2, 2)], NAMES, None, NAMES, [0, 1, 2]),
        ([BLACK, RED, TEAL], TABLE, None, NAMES, [0, 1, 2]),
        ([0, 1, 2], TABLE, None, NAMES, [0, 1, 2]),
        ([BLACK, RED, TEAL], TABLE[:2], "#008080", NAMES[:2], [0, 1, -1]),
        ([BLACK, RED, TEAL], None, None, ("#000000", "#008080", "#c80000"), [0, 2, 1]),
        ([BLACK, WHITE, RED], None, None, ("#000000", "#ffffff", "#c80000"), [0, 1, 2]),
        ([BLACK, RED], ["land", "road"], None, ("land", "road"), [0, 1]),
        ([BLACK, RED], ["road"], None, ("background", "road"), [0, 1]),
        ([(9, 9, 9, 0), (255, 255, 255, 255)], None, None, TWO, [0, 1]),
        ([(0, 0, 0, 0), (0, 0, 0, 255)], None, None, TWO, [0, 1]),
    ],
)
def test_what_values_mean(tmp_path, values, names, ignore, classes, meant):
    data = read_masks(write_masks(tmp_path, blocks(values), names=names), ignore)
    assert data.classes == classes
    assert np.array_equal(data.mask(0), expected := blocks(meant))
    assert data.pixels(data.masks).tolist() == [(expected == index).sum() for index in range(len(classes))]


@pytest.mark.parametrize(
    ("masks", "names", "ignore", "message"),
    [
        ([[0, 1], [0, 7]], NAMES, None, r"1\.png holds the value 7, .*classes\.txt.* --ignore-index 7\."),
        ([[0, 1, 2, 3]], NAMES, None, "--ignore-index 3.* or give --ignore-index 0"),
        ([[0, 1], [0, 255]], None, None, r"1\.png holds the value 255, .*--ignore-index 255"),
        ([[0, 1], [0, 255]], TWO, None, r"1\.png holds the value 255"),
        ([[0, 1, 255]], NAMES, None, "holds the value 255"),
        ([[0, 255]], None, 255, "one class"),
        ([[0, 255]], TWO, 255, "Only 'background' occurs"),
        ([[0]], None, None, "one class"),
        ([[4]], NAMES, 4, "No pixel"),
        ([[0, 1, 2]], NAMES, 0, "'ground' .* may have the value 0 or 1"),
        ([[BLACK, RED, TEAL]], NAMES, None, "gives no colours"),
        ([[BLACK, RED, TEAL]], TABLE[:2], None, "--ignore-index '#008080'"),
    ],
)
def test_what_cannot_be_known_is_refused(tmp_path, masks, names, ignore, message):
    with pytest.raises(SwinkitError, match=message):
        read_masks(write_masks(tmp_path, *map(blocks, masks), names=names), ignore)


@pytest.mark.parametrize("names", [None, NAMES])
def test_255_is_never_ignored_in_silence(tmp_path, caplog, names):
    read_masks(path := write_masks(tmp_path, blocks([0, 1, 2, 255]), names=names), 255)
    assert "255" not in caplog.text.replace(path, "")
    read_masks(path)
    assert "The value 255" in caplog.text


@pytest.mark.parametrize("names", [None, NAMES, TABLE])
def test_a_shared_palette_is_read_by_index(tmp_path, names):
    mask = with_palette(blocks([0, 1, 2]), [BLACK, RED, TEAL])
    assert np.array_equal(read_masks(write_masks(tmp_path, mask, names=names)).mask(0), blocks([0, 1, 2]))


@pytest.mark.parametrize("other", [with_palette(blocks([0, 1]), [BLACK, RED]), blocks([BLACK, RED])])
def test_palettes_of_each_files_own_are_read_by_colour(tmp_path, other):
    for names, teal, red in (None, 1, 2), (TABLE, 2, 1):
        data = read_masks(write_masks(tmp_path, with_palette(blocks([0, 1]), [BLACK, TEAL]), other, names=names))
        assert np.array_equal([data.mask(0), data.mask(1)], [blocks([0, teal]), blocks([0, red])])


def test_black_and_white_in_any_mode(tmp_path):
    grey = Image.fromarray(blocks([0, 255]).astype(np.uint8))
    masks = [*map(grey.convert, ["1", "L", "LA", "RGB", "RGBA"]), with_palette(blocks([1, 0]), [WHITE, BLACK])]
    data = read_masks(write_masks(tmp_path, *masks))
    assert all(np.array_equal(data.mask(row), blocks([0, 1])) for row in range(len(masks)))


def test_16_bits(tmp_path):
    data = read_masks(write_masks(tmp_path, blocks([0, 300, 65535]).astype(np.uint16)), 65535)
    assert data.coding.ids == ("0", "300") and np.array_equal(data.mask(0), blocks([0, 1, -1]))


@pytest.mark.parametrize(
    ("stored", "options", "ignore", "meant"),
    [
        (blocks([False, True]), {}, None, [0, 1]),
        (blocks([0, 1, np.nan]).astype(np.float32), {}, None, [0, 1, -1]),
        (blocks([0, 1, -1]).astype(np.int8), {}, -1, [0, 1, -1]),
        (blocks([0, 1, 2])[None], {"compression": "lzw"}, None, [0, 1, 2]),
        (
            blocks([0, 1, 2]).astype(np.uint8),
            {"colormap": np.arange(768, dtype=np.uint16).reshape(3, -1)},
            2,
            [0, 1, -1],
        ),
        (blocks([BLACK, RED]).astype(np.uint8).transpose(2, 0, 1), {"photometric": "rgb"}, None, [0, 1]),
    ],
)
def test_tiff(tmp_path, stored, options, ignore, meant):
    path = write_masks(tmp_path, blocks([0]), suffix=".tif")
    tifffile.imwrite(tmp_path / "masks/0.tif", stored, **options)
    assert np.array_equal(read_masks(path, ignore).mask(0), blocks(meant))


@pytest.mark.parametrize(
    ("stored", "message"),
    [(blocks([0, 0.5]), "fractions"), (np.stack([blocks([0, 1], seed) for seed in range(5)]), "has more")],
)
def test_tiffs_that_are_no_masks(tmp_path, stored, message):
    path = write_masks(tmp_path, blocks([0]), suffix=".tif")
    tifffile.imwrite(tmp_path / "masks/0.tif", stored)
    with pytest.raises(SwinkitError, match=message):
        read_masks(path)


def discs(*fills):
    image = Image.new("L", (400, 400))
    for index, fill in enumerate(fills):
        ImageDraw.Draw(image).circle((200, 200), 150 - 60 * index, fill)
    return image


@pytest.mark.parametrize(("shrink", "suffix"), [(1, ".jpg"), (2, ".png"), (4, ".png")])
def test_blurred_black_and_white_is_cut_in_the_middle(tmp_path, caplog, shrink, suffix):
    data = read_masks(write_masks(tmp_path, discs(255).reduce(shrink), suffix=suffix))
    assert data.classes == TWO and "blurred edges" in caplog.text
    assert np.array_equal(data.mask(0), np.array(Image.open(data.masks[0])) >= 128)


@pytest.mark.parametrize("names", [None, NAMES])
@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_other_blurred_masks_are_refused(tmp_path, names, suffix):
    mask = discs(255, 128).resize((170, 170), Image.Resampling.BILINEAR)
    with pytest.raises(SwinkitError, match="smooth resizing"):
        read_masks(write_masks(tmp_path, mask, names=names, suffix=suffix))


@given(arrays(np.int16, (5, 7)))
def test_histogram(values):
    assert np.array_equal(histogram(values), np.unique(values, return_counts=True))


NAMED, VALUED = ("sky", "traffic light"), (0, 7)
COLOURED = ("0", "#8040ff")


@pytest.mark.parametrize(
    ("text", "names", "values", "colours"),
    [
        ("\ufeffsky\r\n\r\n traffic light \r\n", NAMED, None, None),
        ("# classes\nName\nsky\ntraffic light", NAMED, None, None),
        ("__ignore__\nsky\ntraffic light", NAMED, None, None),
        ("sky, traffic light\n", NAMED, None, None),
        ("zone 1\nzone 2\nsea", ("zone 1", "zone 2", "sea"), None, None),
        ("sky\n50 sign\nbus, coach", ("sky", "50 sign", "bus, coach"), None, None),
        ("0 sky\n7 traffic light", NAMED, VALUED, None),
        ("My classes\n\nPixel Value;Class\n0;sky\n;\n7;traffic light", NAMED, VALUED, None),
        ('"sky",0\n"traffic light",7', NAMED, VALUED, None),
        ("0: zone 1\n7: zone (2)", ("zone 1", "zone (2)"), VALUED, None),
        ("0\n7", ("0", "7"), VALUED, None),
        ("# label:color_rgb:parts:actions\nsky:0,0,0::\ntraffic light:128,64,255:a,b:", NAMED, None, COLOURED),
        ("name,r,g,b\nsky, 0, 0, 0\ntraffic light, 128, 64, 255", NAMED, None, COLOURED),
        ("B;G;R;Notes;Name;ID\n0;0;0;12 x;sky;0.0\n255;64;128;;traffic light;7.0", NAMED, VALUED, COLOURED),
        ('label,color\nsky,000000\ntraffic light,"(128, 64, 255)"', NAMED, None, COLOURED),
        ("0 0 0\tsky\n128 64 255\t\ttraffic light", NAMED, None, COLOURED),
        ("#000000 sky\n#8040FF traffic light", NAMED, None, COLOURED),
        ("0,sky,(0, 0, 0)\n7,traffic light,(128, 64, 255)", NAMED, VALUED, COLOURED),
        ("sky:0,0,0::\nzone 2:128,64,255::", ("sky", "zone 2"), None, COLOURED),
    ],
)
def test_class_lists(tmp_path, text, names, values, colours):
    (path := tmp_path / "classes.txt").write_bytes(text.encode())
    listed = read_class_list(path)
    assert (listed.names, listed.values) == (names, values)
    assert (listed.colours and tuple(map(show_code, listed.colours))) == colours


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "names no classes"),
        (b"sky\nSky", "line 2: 'Sky' repeats sky, from line 1"),
        (b"0,sky\n0,sea", "repeats 0"),
        (b"0,sky\nsea\n2,land", "line 2"),
        (b"7,sky,0", "several numbers"),
        (b"id,name\n0,sky\nn/a,sea", "line 3"),
        (b"sky\nsea\n255,land", "line 3: .* Give every class a value"),
        (b"sky,0,0,300", "from 0 to 255"),
        ("caf\u00e9".encode("cp1252"), "not UTF-8"),
    ],
)
def test_bad_class_lists(tmp_path, content, message):
    (path := tmp_path / "classes.txt").write_bytes(content)
    with pytest.raises(SwinkitError, match=message):
        read_class_list(path)


@pytest.mark.parametrize(
    "names",
    [["background", "Boeing 737", "Airbus 320"], ["sky", "1 euro", "2 euro"], ["A 380", "Boeing 737", "MiG 29"]],
)
def test_numbers_that_the_masks_do_not_fit_are_parts_of_names(tmp_path, names):
    data = read_masks(write_masks(tmp_path, blocks([0, 1, 2]), names=names))
    assert list(data.classes) == names and np.array_equal(data.mask(0), blocks([0, 1, 2]))


@pytest.mark.parametrize(
    ("values", "nodata", "names", "classes", "indices"),
    [
        ([0, 1, 2], 0, None, ("1", "2"), [-1, 0, 1]),
        ([0, 1, 2], 0, ["crop", "water", "ice"], ("crop", "water", "ice"), [-1, 0, 1]),
        ([0, 1, 2], 0, ["no data", "crop", "water"], ("crop", "water"), [-1, 0, 1]),
        ([0, 1, -9999], -9999, None, ("background", "foreground"), [0, 1, -1]),
        ([0, 1, 9], 9, ["crop", "water"], ("crop", "water"), [0, 1, -1]),
        ([0, 1, 1], 0, None, ("background", "foreground"), [0, 1, 1]),
        ([0, 1, 2], 0, ["background", "roof", "road"], ("background", "roof", "road"), [0, 1, 2]),
    ],
)
def test_declared_no_data_is_ignored_unless_it_is_the_background(tmp_path, values, nodata, names, classes, indices):
    write_masks(tmp_path, blocks([0]), names=names, suffix=".tif")
    stored = blocks(values).astype(np.int16 if nodata < 0 else np.uint8)
    tifffile.imwrite(tmp_path / "masks/0.tif", stored, extratags=[(42113, "s", 0, str(nodata))])
    data = read_masks(tmp_path)
    assert data.classes == classes and np.array_equal(data.mask(0), blocks(indices))
    assert data.pixels(data.masks).sum() == (blocks(indices) >= 0).sum()


def test_a_checksum_notices_a_mask_that_only_moved(tmp_path):
    mask = blocks([0, 1])
    first, mirrored, again = read_masks(write_masks(tmp_path, mask, mask[:, ::-1], mask)).checksums
    assert first == again != mirrored
