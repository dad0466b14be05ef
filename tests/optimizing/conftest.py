import pytest
import torch

from swinkit.optimizing import describe_precisions


@pytest.fixture
def int8():
    """Skips a test that needs int8 to be what really runs."""
    how = describe_precisions(torch.device("cpu"))["int8"]
    if how is None or how["runs"] != "int8":
        pytest.skip("no int8 kernel runs on this processor")
