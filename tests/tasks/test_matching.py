import pytest
from helpers import tiny_swin

from swinkit._errors import SwinkitError
from swinkit.tasks.matching import match_classes


@pytest.fixture
def model():
    model = tiny_swin()
    model.labels = ("tench, Tinca tinca", "crane", "sea lion", "crane", "lion, sea lion")
    model.label_ids = ("n01", "n02", "n03", "n04", "n05")
    return model


def test_labels_ids_synonyms_and_indices(model):
    assert match_classes(["n04", "Tench", "tinca_tinca", "Sea Lion", "lion"], model).tolist() == [3, 0, 0, 2, 4]
    assert match_classes(["004", "1"], model).tolist() == [4, 1]
    assert match_classes(["4", "1"], tiny_swin()).tolist() == [4, 1]


def test_numeric_labels_are_names_and_not_indices(model):
    model.labels = ("1", "2", "3", "4", "10")
    assert match_classes(["1", "4"], model).tolist() == [0, 3]
    with pytest.raises(SwinkitError, match="no class called '0'"):
        match_classes(["0", "1"], model)


@pytest.mark.parametrize(("name", "message"), [("crane", "'n02', 'n04'"), ("sea lions", "Did you mean 'sea lion'")])
def test_unknown_and_ambiguous_names(model, name, message):
    with pytest.raises(SwinkitError, match=message):
        match_classes([name], model)


def test_a_model_with_no_labels(caplog):
    """Another library may have numbered the folders 0, 1, 10, 11, 2, so taking them for indices is an assumption."""
    model = tiny_swin(num_classes=12)
    assert match_classes(["2", "10"], model).tolist() == [2, 10] and "class indices" in caplog.text
    with pytest.raises(SwinkitError, match=r"no names for its 12 classes.*Set model\.labels"):
        match_classes(["cat", "dog"], model)
