import pytest
from other_models import MODELS


@pytest.fixture(params=MODELS)
def family(request):
    """The name of one of the models in `other_models`."""
    return request.param
