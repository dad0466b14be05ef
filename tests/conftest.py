import gc
import os
import tarfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from swinkit.optimizing import describe_precisions

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # also where a test imports ONNX Runtime itself

if "PYTEST_XDIST_WORKER" in os.environ:  # torch's idle threads busy-wait, which would starve the other workers
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# torch and transformers create millions of long-lived objects, which the default threshold of 700 rescans too often.
gc.set_threshold(50_000)

ARCHIVES = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    """`real_data("ants-bees")` is that data set's folder. The test is skipped where the archive is absent."""
    root = tmp_path_factory.mktemp("real-data")

    def unpack(name):
        if not (root / name).exists():
            archive = next(ARCHIVES.glob(f"{name}.tar.*"), None)
            if archive is None:
                pytest.skip(f"the {name} archive is not in ../shared/data")
            with tarfile.open(archive) as tar:
                tar.extractall(root, filter="data")
        return root / name

    return unpack


@pytest.fixture
def require_hub_model():
    """`require_hub_model("owner/name")` skips the test where those weights are neither cached nor downloadable.

    It asks the Hub's own client, so a fault in swinkit's loader fails the test and cannot skip it.
    """
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
    from huggingface_hub.utils import httpx

    def require(repository):
        if isinstance(try_to_load_from_cache(repository, "model.safetensors"), str):
            return
        try:
            get_hf_file_metadata(hf_hub_url(repository, "model.safetensors"))
        except errors.HfHubHTTPError as error:
            pytest.skip(f"the Hugging Face Hub answered {error.response.status_code} for {repository}")
        except (errors.OfflineModeIsEnabled, httpx.TransportError):
            pytest.skip("there is no connection to the Hugging Face Hub")

    return require


@pytest.fixture
def full_disk():
    """Inside `with full_disk(size):`, the system refuses to let any file grow beyond that many bytes."""
    resource = pytest.importorskip("resource")

    @contextmanager
    def limit(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limit


@pytest.fixture
def int8():
    """Skips a test that needs int8 to be what really runs."""
    how = describe_precisions(torch.device("cpu"))["int8"]
    if how is None or how["runs"] != "int8":
        pytest.skip("no int8 kernel runs on this processor")
