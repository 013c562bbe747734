import pytest

from tests.tiny import train, write_recipe


@pytest.fixture(scope="package")
def recipe(tmp_path_factory):
    return write_recipe(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="package")
def unbroken(recipe):
    """The metrics of the tiny recipe on one rank. Its folder is `recipe.parent / "unbroken"`."""
    return train(recipe, recipe.parent / "unbroken")
