from types import SimpleNamespace

import torch
from helpers import train_options
from hypothesis import given, settings
from hypothesis import strategies as st

from swinkit.tasks.trainable import Examples
from swinkit.training.batches import Batches


class Numbers(Examples):
    """Each item is its index, with a random fraction."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return index + torch.rand(()) / 2

    def collate(self, items):
        return torch.stack(items)


def ranks(images, batch_size, accumulate, count):
    options = train_options(seed=0, batch_size=batch_size, accumulate=accumulate, workers=0)
    group = [SimpleNamespace(rank=rank, count=count, device=torch.device("cpu")) for rank in range(count)]
    splits = {"train": Numbers(images), "val": Numbers(images)}
    return [Batches(splits, options.optimization, options.machine, processes) for processes in group]


def items(batches):
    return sorted(item for batch in batches if batch.images for item in batch.data.tolist())


@settings(max_examples=40)
@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 3), st.integers(1, 3))
def test_a_step_has_the_same_images_however_it_is_split_into_batches_and_processes(
    images, batch_size, accumulate, count
):
    group = ranks(images, batch_size, accumulate, count)
    shared = [list(batches.training(1, 0)) for batches in group]
    [alone] = ranks(images, batch_size * accumulate * count, 1, 1)
    steps = list(alone.training(1, 0))
    for index, step in enumerate(steps):
        parts = [part for own in shared for part in own[index * accumulate : (index + 1) * accumulate]]
        assert items(parts) == items([step])
        assert max(part.images for part in parts) <= batch_size
    assert list(map(int, items(steps))) == list(range(images))
    assert list(map(int, items(part for batches in group for part in batches.evaluation("val")))) == list(range(images))
    assert items(alone.training(1, 1)) == items(steps[1:])
    assert items(alone.training(2, 0)) != items(steps)
