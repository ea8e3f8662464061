import gc
import os
import signal
from functools import cache
from pathlib import Path

import pytest

# Tests run side by side on tiny models, where more threads only get in each other's way.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_OFFLINE"] = "1"
# A suite that is started in the background inherits ignored signals, which the trainer would respect.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_itemcollected(item):
    if item.path.parent == Path(__file__).with_name("gpu"):
        item.add_marker("gpu")
    if "project" in item.fixturenames and not item.get_closest_marker("quick"):
        item.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports the libraries, whose objects live to the end. The garbage collector can leave them alone."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def libraries_left_alone():
    """Tests import more of them, which the full collection at the end of every run would walk again."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def zoo_folder(tmp_path_factory):
    """A function from a model type to its tiny model's folder."""
    import zoo

    return cache(lambda model_type: zoo.save(tmp_path_factory.mktemp(model_type), model_type))


@pytest.fixture(scope="session")
def seeing_folder(tmp_path_factory):
    """The same, for the models that take images."""
    import seeing

    return cache(lambda model_type: seeing.save(tmp_path_factory.mktemp(model_type), model_type))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    import tiny

    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def project(tmp_path, tiny_model, monkeypatch):
    from projects import Project

    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, tiny_model)
