from functools import cache
from pathlib import Path

import pytest
import talker
import trl
from projects import Project

from gspo_trainer.user_code import find_callable

# By the start of a template's name: the tokens that its models stop at, and their other control tokens.
CONTROL_TOKENS = {
    "llama3": (["<|eot_id|>"], []),
    "gptoss": (["<|return|>", "<|call|>"], ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"]),
    "gemma4": (["<turn|>", "<|tool_response>"], ["<|turn>", "<|channel>", "<channel|>", '<|"|>']),
    "glm": (["<|user|>", "<|observation|>"], ["<|assistant|>"]),
    "mistral": (["</s>"], ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"]),
}


@pytest.fixture(scope="session")
def talking_model(tmp_path_factory):
    return talker.save(tmp_path_factory.mktemp("talker"))


@pytest.fixture
def project(tmp_path, talking_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, talking_model)


@pytest.fixture(scope="session")
def model_with(tmp_path_factory):
    """A function from the name of a real chat template, of which TRL ships copies, to a model folder with it."""

    @cache
    def folder(name=None):
        template = talker.TEMPLATE
        if name:
            template = (Path(trl.__file__).with_name("chat_templates") / f"{name}.jinja").read_text()
        family = next((family for family in CONTROL_TOKENS if str(name).startswith(family)), None)
        ends, others = CONTROL_TOKENS.get(family, ([talker.END], []))
        markup = [*talker.MARKUP, *(token for token in ends + others if token not in talker.SPECIAL)]
        stop_ids = talker.tokenizer(markup=markup).convert_tokens_to_ids(ends)
        return talker.save(tmp_path_factory.mktemp("format"), template, ends[0], (), markup, eos_token_id=stop_ids)

    return folder


@pytest.fixture
def tasks():
    """The module `example_tasks`, as the trainer has imported it."""
    names = find_callable(f"{talker.TASKS}:add", "tools").__globals__
    names["EVENTS"].clear()
    names["RELEASE"].clear()
    yield type("Tasks", (), {"events": names["EVENTS"], "release": names["RELEASE"]})
    names["RELEASE"].set()
