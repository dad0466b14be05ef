import pkgutil

import swinkit


def test_no_module_has_the_name_of_a_public_function():
    """Importing it would replace the function as an attribute of the package."""
    assert not {module.name for module in pkgutil.iter_modules(swinkit.__path__)} & set(swinkit.__all__)
