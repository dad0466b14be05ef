import pytest
import torch
from helpers import tiny_swin
from PIL import Image

import swinkit


def kernel_without_scratch():
    raise MemoryError


@pytest.mark.parametrize("exhaust", [lambda: torch.empty(2**60, dtype=torch.uint8), kernel_without_scratch])
def test_predict_names_the_options_that_help_when_memory_runs_out(exhaust):
    model = tiny_swin()
    model.norm.register_forward_hook(lambda *_: exhaust())
    with pytest.raises(swinkit.SwinkitError, match=r"Out of memory.*--batch-size"):
        list(swinkit.predict(model, Image.new("RGB", (32, 32))))


def test_another_error_is_not_blamed_on_memory():
    model = tiny_swin()
    model.norm.register_forward_hook(lambda *_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        list(swinkit.predict(model, Image.new("RGB", (32, 32))))
