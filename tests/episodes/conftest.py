from functools import cache
from pathlib import Path

import pytest
import talker
import trl

from gspo_trainer.tasks.user_code import find_callable

ENDS = {"llama3_1": "<|eot_id|>", "llama3_2": "<|eot_id|>"}


@pytest.fixture(scope="session")
def talking_model(tmp_path_factory):
    return talker.save(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="session")
def model_with(tmp_path_factory):
    """A function from the name of a real chat template, of which TRL ships copies, to a model folder with it."""

    @cache
    def folder(name=None):
        template = talker.TEMPLATE
        if name:
            template = (Path(trl.__file__).with_name("chat_templates") / f"{name}.jinja").read_text()
        return talker.save(tmp_path_factory.mktemp("format"), template, ENDS.get(name, talker.END), phrases=())

    return folder


@pytest.fixture
def tasks():
    """The module `example_tasks`, as the trainer has imported it."""
    names = find_callable(f"{talker.TASKS}:add", "tools").__globals__
    names["EVENTS"].clear()
    names["RELEASE"].clear()
    yield type("Tasks", (), {"events": names["EVENTS"], "release": names["RELEASE"]})
    names["RELEASE"].set()
