"""What the table of tasks promises, and samples that are not whole files."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import train_options
from PIL import Image

import swinkit
from swinkit._errors import UsageError
from swinkit.data.preprocess import ImageLoader
from swinkit.data.readers.base import Window
from swinkit.data.samples import LabelledData, Samples
from swinkit.models import Preprocessing
from swinkit.tasks import TASKS
from swinkit.tasks.classify.examples import TrainingImages
from swinkit.tasks.classify.training import Training
from swinkit.tasks.options import OPTIONS

PIXELS = np.arange(16 * 16 * 3, dtype=np.uint8).reshape(16, 16, 3)


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_every_task_has_every_part(task):
    data = task.data
    assert all(map(callable, (data.describe, data.draw)))
    assert all(map(callable, (task.training, task.prediction, task.evaluate, task.export.unlabelled_input)))
    assert set(task.train_options) <= OPTIONS.keys()


def test_the_tables_of_tasks_and_options_import_no_task_and_no_torch():
    program = "import sys, swinkit.tasks.options; assert not {'torch', 'swinkit.tasks.classify'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "segmnet"}, "task must be one of classify, regress, segment, detect.*Did you mean 'segment'"),
        ({"task": "detect", "head": "upernet"}, "head must be one of rcnn, cascade, atss, .*, not 'upernet'"),
    ],
)
def test_an_unknown_task_or_head_is_refused_before_the_data_is_read(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        swinkit.train(tmp_path / "absent", tmp_path / "run", **options)


def test_the_fingerprint_covers_values_and_windows():
    def fingerprint(value=1.0, top=0):
        samples = Samples.of("", ["a", "b"], [[0], [1]], values=[value, 2], windows=[Window(top, 0, 8, 8)] * 2)
        data = LabelledData("", ("x", "y"), False, {"train": samples, "val": samples})
        return Training(data).fingerprint(2)

    assert len({fingerprint(), fingerprint(), fingerprint(value=3.0), fingerprint(top=8)}) == 3


def test_small_training_images_may_be_windows_or_items(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    windows = Samples.of(str(tmp_path), ["a.png"], [[0]], windows=[Window(8, 0, 8, 8)])
    items = Samples.of_items([(PIXELS[8:, :8], 0)], [[0]])
    loader, options = ImageLoader(Preprocessing(size=(8, 8), resize=None)), train_options(augment="none").regularization
    for samples in windows, items:
        images = TrainingImages(samples, 2, loader, options)
        (image,), _ = images.finish(images.collate([images[0]]))
        np.testing.assert_allclose(image, loader.prepare(PIXELS[8:, :8]), atol=1e-5)
