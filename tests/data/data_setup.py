"""What the data tests share."""

import json

import datasets
import pytest
import tiny

from gspo_trainer.config.schema import DataConfig
from gspo_trainer.data.prompts import load_prompts
from gspo_trainer.data.rows import RowReader

TOKENIZER = tiny.tokenizer()


@pytest.fixture(autouse=True, scope="module")
def private_cache(tmp_path_factory):
    """Keep the tests' Arrow files out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
        yield


def write_jsonl(path, rows):
    """Write rows to a JSONL file, and return its path."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def numbered(count, start=0):
    """Make rows whose prompts and answers are all different."""
    return [{"prompt": f"question {number}", "answer": str(number)} for number in range(start, start + count)]


def chat(**texts):
    """Make messages from keywords, as in `chat(system="be brief", user="hi")`."""
    return [{"role": role, "content": text} for role, text in texts.items()]


def load(
    path,
    limit=None,
    tokenizer=TOKENIZER,
    check_row=lambda row: None,
    max_unscorable=0.5,
    reward_columns=None,
    **settings,
):
    """Return the training prompts, the held-out ones and the notes. Nothing is held out unless asked for."""
    notes = []
    settings.setdefault("holdout", 0)
    if not isinstance(path, list):
        path = str(path)
    reader = RowReader(DataConfig(path=path, **settings), tokenizer)
    train, held_out = load_prompts(reader, limit, check_row, notes.append, max_unscorable, reward_columns)
    return train, held_out, notes


def contents(prompts):
    """List each prompt's content."""
    return [prompts[index].content for index in range(len(prompts))]


def pairs(prompts):
    """List each prompt's content with its answer."""
    return [(prompts[index].content, prompts[index].row["answer"]) for index in range(len(prompts))]
