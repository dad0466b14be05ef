"""`train` on a map-style Dataset."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from training_helpers import CLASSES, same, weights_of, write_folders

import swinkit
from swinkit import SwinkitError
from swinkit.data.items import read_items
from swinkit.models.preprocessing import IMAGENET_MEAN, IMAGENET_STD

NORMALISE = transforms.Compose([transforms.ToTensor(), transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)])


def pairs(labels):
    return [(np.full((8, 8), index, np.uint8), label) for index, label in enumerate(labels)]


@pytest.fixture(scope="module")
def from_files(data, pretrained, tmp_path_factory):
    return swinkit.train(data, tmp_path_factory.mktemp("files"), model=pretrained, epochs=1, batch_size=8, device="cpu")


@pytest.mark.parametrize("transform", [None, transforms.ToTensor(), NORMALISE], ids=["PIL", "tensor", "normalised"])
def test_image_folders_train_the_model_that_their_files_do(fit, data, from_files, transform):
    run = fit({split: ImageFolder(data / split, transform) for split in ("train", "val")}).out
    model, expected = swinkit.load(run), swinkit.load(from_files.out)
    assert same(weights_of(run), weights_of(from_files.out))
    assert (model.labels, model.preprocessing) == (CLASSES, expected.preprocessing)
    assert model.image_record == expected.image_record


def test_a_dataset_is_split_without_leaks_and_resumes(fit, tmp_path):
    folder = ImageFolder(write_folders(tmp_path / "data", all=(10, 10)))
    thrice = [folder[index] for index in range(20)] * 3
    result = fit(thrice, val_fraction=0.25)
    assert (
        result.metrics["images"] % 3 == 0
        and swinkit.load(result.out).image_record.validated_count * 3 == result.metrics["images"]
    )
    assert len(swinkit.train(thrice, result.out, resume=True, epochs=2).history) == 2
    with pytest.raises(SwinkitError, match="resumes only on the same data"):
        swinkit.train(tmp_path / "data", result.out, resume=True)
    assert swinkit.evaluate(fit(Subset(folder, range(5, 15))).out, tmp_path / "data")["images"] == 2


@pytest.mark.parametrize(
    ("labels", "classes", "indices"),
    [
        ([10, torch.tensor(2), np.int64(0)], tuple(map(str, range(11))), [[10], [2], [0]]),
        (["dog", "cat"], ("cat", "dog"), [[1], [0]]),
        ([torch.tensor([1.0, 0, 1]), [0, 0, 0]], ("0", "1", "2"), [[0, 2], [-1, -1]]),
        ([["b", "a"], ["a"]], ("a", "b"), [[0, 1], [0, -1]]),
    ],
)
def test_labels_are_indices_names_or_vectors(labels, classes, indices):
    data = read_items(pairs(labels))
    assert (data.classes, data.splits["all"].labels.tolist()) == (classes, indices)
    assert data.multi_label == (len(indices[0]) > 1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (7, "map-style Dataset"),
        (DataLoader(pairs([0, 1])), "Give its .dataset"),
        ([], "no items"),
        ({"a": pairs([0])}, "train, val and test"),
        ([{"image": 0, "label": 0}], "a pair"),
        (pairs([0, 2.5]), "Item 1 has the label 2.5"),
        (pairs([-1]), "the label -1"),
        (pairs([np.eye(2)]), "masks or boxes"),
        ([(torch.linspace(-2, 2, 48).view(3, 4, 4), 0)], "normalised already"),
    ],
)
def test_what_is_no_such_dataset_is_refused(fit, given, message):
    with pytest.raises(SwinkitError, match=message):
        fit(given)


def test_random_transforms_get_a_warning(data, caplog):
    read_items(ImageFolder(data / "val", transforms.RandomCrop(8)))
    assert "differ at each fetch" in caplog.text
