"""Samples that are not whole files with classes. Those are tested with their layouts."""

import pickle

import numpy as np
import pytest
from image_files import picture
from PIL import Image
from training_helpers import training_splits

from swinkit.data.decoding import decode
from swinkit.data.fitting import InputRule, fit_input
from swinkit.data.images import UnreadableImage
from swinkit.data.preprocess import ImageLoader
from swinkit.data.readers.base import Window
from swinkit.data.samples import LabelledData, Samples
from swinkit.data.splits.seen import Memory, extend_record
from swinkit.data.stream import Input, read_batches
from swinkit.models import Preprocessing

SCENE = picture(40, 60)
WINDOWS = [Window(0, left, 40, 20) for left in (0, 20, 40)]


class Greys:
    """Item i is an image of grey level i."""

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return Image.new("L", (8, 8), index), index % 2


def split(samples, classes=()):
    return training_splits(LabelledData("data", classes, False, {"all": samples})).splits


@pytest.fixture
def tiles(tmp_path):
    """Three windows in each of five scenes."""
    for scene in range(5):
        Image.fromarray(SCENE if scene < 2 else SCENE + scene).save(tmp_path / f"{scene}.tif")
    names = [f"{scene}.tif" for scene in range(5) for _ in WINDOWS]
    return Samples.of(str(tmp_path), names, [[0], [1], [0]] * 5, windows=WINDOWS * 5)


def test_a_window_loads_as_that_part_of_its_scene(tiles):
    loader, chosen = ImageLoader(Preprocessing()), tiles.select([4, 2])
    assert [chosen.name(0), chosen.name(1)] == ["1.tif[0:40, 20:40]", "0.tif[0:40, 40:60]"]
    ((middle, right),) = read_batches(loader.prepare, map(Input, chosen), batch_size=2, workers=2)
    assert middle.value.equal(loader.prepare(SCENE[:, 20:40])) and right.value.equal(loader.prepare(SCENE[:, 40:]))


def test_the_windows_of_a_scene_stay_in_one_split(tiles, tmp_path):
    train, val = split(tiles, ("a", "b")).values()
    assert len(val) in (3, 6) and not {sample.path for sample in train} & {sample.path for sample in val}
    assert list(tiles.select(Memory(extend_record(None, train, val)).recall(tiles).validated)) == list(val)


def test_an_error_names_the_window(tiles, tmp_path):
    (tmp_path / "0.tif").unlink()
    with pytest.raises(UnreadableImage, match=r"0\.tif\[0:40, 20:40\]: No such file"):
        decode(tiles[1])


def test_items_keep_their_labels_through_splitting_and_pickling(tmp_path):
    samples = Samples.of_items(Greys(), [[index % 2] for index in range(10)])
    val = pickle.loads(pickle.dumps(split(samples, ("even", "odd"))["val"]))
    greys = [decode(item).pixels.getpixel((0, 0)) for item in val]
    assert greys == val.rows.tolist() and [grey % 2 for grey in greys] == val.labels[:, 0].tolist()
    assert fit_input(samples) == InputRule(3)


def test_a_bad_item_is_named_and_a_bug_in_the_dataset_is_not_hidden():
    samples = Samples.of_items([(np.zeros(5), 0), None])
    with pytest.raises(UnreadableImage, match=r"list\[0\]: its shape"):
        decode(samples[0])
    with pytest.raises(TypeError):
        decode(samples[1])


@pytest.mark.parametrize("values", [np.arange(10) / 4, np.arange(20).reshape(10, 2)])
def test_numbers_stay_with_their_samples(values):
    train, val = split(Samples.of("", [f"{index}.jpg" for index in range(10)], values=values)).values()
    assert (len(train), len(val)) == (8, 2)
    both = train.joined(val)
    assert np.array_equal(both.values, values.reshape(10, -1)[[int(path[0]) for path in both]])
