"""Running out of memory, as an error that names the options which help."""

from collections.abc import Iterator
from contextlib import contextmanager

from swinkit._device import is_out_of_memory
from swinkit._errors import SwinkitError

WHILE_READING = "Out of memory while listing the data. Train on a part of it, or on a machine with more memory."
WHILE_BUILDING = "Out of memory while building the model. Choose a smaller --model, --head-width or --window."
WHILE_TRAINING = (
    "Out of memory. These keep the recipe as it is, and work with --resume: halve --batch-size and double "
    "--accumulate, or add --checkpointing. Otherwise try --precision bf16 on a GPU, --freeze 2, a smaller --size or a "
    "smaller --model."
)
_KILLED_WORKER = ("is killed by signal", "exited unexpectedly", "shared memory", "unable to write to file </torch")


@contextmanager
def explain_memory_errors(advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        text = str(error)
        if any(sign in text for sign in _KILLED_WORKER):
            raise SwinkitError(
                "Reading images failed: a worker stopped, most often for lack of memory or shared memory. "
                f"Lower --workers; with 0, any other cause will show. ({text.strip().splitlines()[-1]})"
            ) from error
        if is_out_of_memory(error):
            raise SwinkitError(advice) from error
        raise
