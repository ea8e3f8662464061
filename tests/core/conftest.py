from functools import cache

import pytest
import zoo


@pytest.fixture(scope="session")
def zoo_folder(tmp_path_factory):
    """A function from a model type to its tiny model's folder."""
    return cache(lambda model_type: zoo.save(tmp_path_factory.mktemp(model_type), model_type))
