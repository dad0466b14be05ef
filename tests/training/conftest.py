import itertools

import pytest
import torch
from training_helpers import save_model, write_folders

import swinkit
from swinkit.training import report


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """Faster for models this small, and the same arithmetic as in the processes that the tests start."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("data"), train=(10, 7, 4), val=(3, 2, 2))


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("pretrained"))


@pytest.fixture
def no_report(monkeypatch):
    """Skip report.html, which takes longer to draw than these runs take to train."""
    monkeypatch.setattr(report, "render", lambda *args: "")


@pytest.fixture
def fit(data, pretrained, tmp_path, no_report):
    """A short run on the CPU, in a new folder unless `out` is given."""
    numbers = itertools.count()

    def run(data=data, out=None, **options):
        options = {"model": pretrained, "epochs": 1, "batch_size": 8, "device": "cpu", "workers": 0} | options
        return swinkit.train(data, out or tmp_path / f"run{next(numbers)}", **options)

    return run
