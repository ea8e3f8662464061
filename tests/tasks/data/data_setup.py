"""What the data tests share."""

import json

import datasets
import pytest
import tiny

from gspo_trainer.config.schema import DataConfig
from gspo_trainer.tasks.data.prompts import load_prompts
from gspo_trainer.tasks.data.rows import RowReader

TOKENIZER = tiny.tokenizer()


@pytest.fixture(autouse=True, scope="module")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
        yield


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def numbered(count, start=0):
    return [{"prompt": f"question {number}", "answer": str(number)} for number in range(start, start + count)]


def load(path, limit=None, tokenizer=TOKENIZER, **settings):
    """The training prompts, the held-out ones and the notes. Nothing is held out unless asked for."""
    notes = []
    config = DataConfig(path=str(path), **{"holdout": 0} | settings)
    return *load_prompts(RowReader(config, tokenizer), limit, lambda row: None, notes.append), notes


def contents(prompts):
    return [prompts[index].content for index in range(len(prompts))]


def pairs(prompts):
    return [(prompts[index].content, prompts[index].row["answer"]) for index in range(len(prompts))]
