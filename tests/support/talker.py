"""Two things to hold a conversation with: a tiny real model that calls tools, and an engine that recites."""

import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import tiny
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from gspo_trainer.config.schema import PYTHON_TOOL, Config, DataConfig, ModelConfig, RolloutConfig
from gspo_trainer.data.rows import RowReader
from gspo_trainer.engines.base import BaseEngine
from gspo_trainer.environments.task import Task
from gspo_trainer.model.source import ModelSource
from gspo_trainer.rollout.episodes import EpisodeRunner, closing_environments, run_episodes
from gspo_trainer.rollout.schedule import GroupRequest
from gspo_trainer.runtime.signals import StopRequest
from gspo_trainer.types import SamplingParams

TASKS = str(Path(__file__).with_name("example_tasks.py"))
END = "<|im_end|>"
SPECIAL = [END, "<|im_start|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
SPECIAL += ["<|python_tag|>", "<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>"]
MARKUP = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
# Like Qwen3's in short: calls are JSON in tags, and reasoning is dropped once the user has spoken again.
TEMPLATE = """
{%- if tools %}<|im_start|>tools {{ tools | map(attribute='function.name') | join(' ') }}<|im_end|>{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }} {% set later = messages[loop.index:] %}
    {%- if message.reasoning_content and not later | selectattr('role', 'eq', 'user') | list %}
        {{- '<think>' + message.reasoning_content + '</think>' }}
    {%- endif %}
    {{- message.content }}
    {%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant {% endif %}"""


def call(name, **arguments):
    """With other spacing than a template's, so that tokenizing a reply again would show."""
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, separators=',:')}</tool_call>"


# Each is one token, so that a random model says it often.
PHRASES = [call("add", a=1, b=2), call("add", a=4, b=5), "<think>hm</think>", "[3]", "[7]", "[12]"]


def tokenizer(template=TEMPLATE, end=END, phrases=(), markup=MARKUP):
    """One token a byte, but for "ab", which it merges."""
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(alphabet)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    core.add_tokens([*markup, *phrases])
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, eos_token=end, pad_token=SPECIAL[2])


def save(folder, template=TEMPLATE, end=END, phrases=PHRASES, markup=MARKUP, model_type="llama", **settings):
    """A random model that mostly says the phrases, "a" and "b", and ends a turn after about three tokens."""
    tokens = tokenizer(template, end, phrases, markup)
    ids = {"eos_token_id": tokens.eos_token_id, "bos_token_id": None, "pad_token_id": tokens.pad_token_id}
    model = tiny.model(model_type, **{"vocab_size": len(tokens), "max_position_embeddings": 4096} | ids | settings)
    with torch.no_grad():  # one feature is large for every token, and so acts as the head's bias
        model.get_input_embeddings().weight[:, 0] = 4
        bias = model.get_output_embeddings().weight[:, 0]
        bias[:] = -1
        bias[tokens.convert_tokens_to_ids([*phrases, "a", "b"])] = 1
        bias[tokens.eos_token_id] = 1 + 1.4 / model.config.hidden_size**0.5
    model.save_pretrained(folder)
    tokens.save_pretrained(folder)
    return str(folder)


class Reciter(BaseEngine):
    """An engine whose nth turn in every episode is the nth of the given replies, one token a poll."""

    def __init__(self, tokens, replies):
        super().__init__()
        self.replies = [
            tokens(reply, add_special_tokens=False)["input_ids"] + [tokens.eos_token_id] for reply in replies
        ]
        self.unsaid = {}
        self.turns = 0
        self.group_size = 1

    def enqueue(self, group):
        for seq in group:
            self.unsaid[seq] = iter(self.replies[min(self.turns // self.group_size, len(self.replies) - 1)])
            self.turns += 1

    def withdraw(self, seq):
        self.unsaid.pop(seq, None)

    def step(self):
        seqs = list(self.unsaid)
        for seq in seqs:
            seq.accept([next(self.unsaid[seq])], [-1.0])
            if seq.turn_over:
                del self.unsaid[seq]
        return seqs or None

    def anyone_expects_work(self, expects_work):
        return expects_work


class Stage:
    """A task from `example_tasks.py`, set up with a model's tokenizer as a run does it."""

    def __init__(self, folder, tools=(), environment=None, agent=None, data=None, **limits):
        self.limits, self.warnings = RolloutConfig(**limits), []
        names = [name and f"{TASKS}:{name}" for name in (environment, agent, *tools)]
        tools = [PYTHON_TOOL if name.endswith(":python") else name for name in names[2:]]
        self.task = Task(
            Config(tools=tools, environment=names[0], agent=names[1], rollout=self.limits), self.warnings.append
        )
        self.source = ModelSource(ModelConfig(name=folder))
        self.tokens = self.source.tokenizer
        self.reader = RowReader(DataConfig(**data or {}), self.tokens, self.task.row_use())
        self.response_tokens = replace(self.source.response_tokens, stop_strings=self.limits.stop)
        self.runners = {"": EpisodeRunner(self.task, self.response_tokens, self.reader, self.source.context_length)}

    def groups(self, engine, rows, group_size=1, seed=0):
        sampling = SamplingParams(self.limits.max_new_tokens, 1.0, self.source.stop_ids)
        if self.limits.stop:
            sampling = replace(sampling, ends_turn=self.response_tokens.ends_turn)
        share = []
        for position, row in enumerate(rows):
            seeds = [1000 * seed + 100 * position + sample for sample in range(group_size)]
            share.append(GroupRequest(position, lambda row=row: self.reader.prompt(row), seeds))
        with closing_environments(self.runners, stop := StopRequest()):
            return run_episodes(self.runners, engine, share, sampling, lambda count: None, stop)

    def recite(self, *replies, **row):
        """One episode in which the model says these things. The stage is closed afterwards."""
        engine = Reciter(self.tokens, replies)
        with closing(self.task):
            (group,) = self.groups(engine, [{"prompt": "go"} | row])
        assert not engine.seqs
        return group.episodes[0]

    def text(self, segment, sampled=None):
        """Of the whole sequence, or only of the tokens after the prompt that were sampled, or supplied."""
        response = segment.response
        if sampled is None:
            return self.tokens.decode(segment.prompt.ids + response.ids)
        return self.tokens.decode(
            [id for id, flag in zip(response.ids, response.sampled, strict=True) if flag == sampled]
        )


def results(episode):
    return [message["content"] for message in episode.dialogue.messages if message["role"] == "tool"]
