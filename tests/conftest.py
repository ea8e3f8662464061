import os

import pytest

# Tests run side by side on tiny models, where more threads only get in each other's way.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    import tiny

    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def project(tmp_path, tiny_model, monkeypatch):
    from projects import Project

    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, tiny_model)
