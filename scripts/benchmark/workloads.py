"""What both trainers are given: a model, prompts, a reward and sizes."""

import csv
import json
import random
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from string import ascii_letters

import torch
import yaml
from by_turns import by_turns  # noqa: F401 (rewards are looked up here)
from PIL import Image
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    Qwen2Config,
    Qwen2Tokenizer,
)

from gspo_trainer.rewards.builtin.text import last_number

GROUP_SIZE, MINIBATCHES, LEARNING_RATE = 8, 4, 1e-6
SOLVED_EXAMPLES, RANDOM_PROMPT_TOKENS, DOCUMENT_TOKENS = 4, 128, 600
SEEING_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# name: (prompts a step, new tokens, reward)
WORKLOADS = {
    "short": (4, 128, "crc_parity"),
    "fewshot": (4, 64, "crc_parity"),
    "labels": (16, 24, "by_turns"),
    "sparse": (4, 384, "correct"),
    "tools": (4, 384, "crc_parity"),
    "images": (4, 8, "by_turns"),
    "documents": (4, 32, "by_turns"),
    "long": (32, 512, "crc_parity"),
}
# name: (vocabulary, layers, width, MLP width, heads, key heads)
RANDOM_MODELS = {
    "random-tiny": (2048, 2, 64, 128, 4, 2),
    "random-wide-vocabulary": (151_936, 2, 64, 128, 4, 2),
    "random-hybrid": (32_768, 8, 512, 1792, 4, 1),  # Qwen3.5, with three gated delta nets in four layers
    "random-0.5b": (151_936, 24, 896, 4864, 14, 2),
    "random-1.5b": (151_936, 28, 1536, 8960, 12, 2),
}


@dataclass(frozen=True)
class Job:
    """One trainer's run."""

    model: str
    data: str  # a JSONL file with exactly one step's prompts, so that neither trainer's shuffling matters
    reward: str
    prompts: int
    new_tokens: int
    precision: str
    steps: int
    rate_size: int = 0  # of the matrices that the device's rates are measured on; 0 means large enough to fill it
    with_tool: bool = False
    keep_freed_memory: bool = True
    micro_batch: int = 0  # TRL's, in responses
    overrides: tuple[str, ...] = ()  # ours
    ablate: tuple[str, ...] = ()


def crc_parity(completion: str, answer: str) -> float:
    return zlib.crc32(completion.encode()) % 2


def correct(completion: str, answer: str) -> float | None:
    return last_number(completion, answer)


def write_gsm8k_prompts(target: Path, gsm8k: Path, count: int, fewshot: bool) -> None:
    problems = [json.loads(line) for line in gsm8k.read_text(encoding="utf-8").splitlines()]
    solved = "".join(f"Question: {p['question']}\nAnswer: {p['answer']}\n\n" for p in problems[-SOLVED_EXAMPLES:])
    rows = [
        {
            "prompt": [{"role": "user", "content": f"{solved}Question: {p['question']}" if fewshot else p["question"]}],
            "answer": p["answer"].rpartition("####")[2].strip(),
        }
        for p in problems[:count]
    ]
    _write_rows(target, rows)


def write_banking77_prompts(target: Path, banking77: Path, count: int) -> None:
    recipe = yaml.safe_load((Path(__file__).parents[2] / "configs" / "banking77.yaml").read_text(encoding="utf-8"))
    with banking77.open(newline="", encoding="utf-8") as file:
        drawn = random.Random(0).sample(list(csv.DictReader(file)), count)
    prompts = [[{"role": "user", "content": recipe["data"]["prompt_template"].format(**row)}] for row in drawn]
    _write_rows(
        target, [{"prompt": prompt, "answer": row["category"]} for prompt, row in zip(prompts, drawn, strict=True)]
    )


def write_random_prompts(target: Path, count: int, tokens: int = RANDOM_PROMPT_TOKENS) -> None:
    draw = random.Random(0)
    prompts = ["".join(draw.choices(ascii_letters, k=tokens)) for _ in range(count)]
    _write_rows(target, [{"prompt": prompt, "answer": "0"} for prompt in prompts])


def write_image_prompts(target: Path, count: int) -> None:
    """No picture comes twice, so that no step finds an earlier one's features."""
    rows = []
    for number in range(count):
        image = target.with_name(f"{number}.png")
        Image.frombytes("RGB", (16, 16), random.Random(number).randbytes(768)).resize((512, 512)).save(image)
        rows.append({"prompt": [{"role": "user", "content": "Describe this."}], "image": str(image), "answer": "0"})
    _write_rows(target, rows)


def write_seeing_model(folder: Path) -> None:
    """SmolVLM, with a processor that makes one tile of a picture."""
    one_tile = {"do_image_splitting": False, "size": {"longest_edge": 512}}
    AutoProcessor.from_pretrained(SEEING_MODEL, **one_tile).save_pretrained(folder)
    AutoModelForImageTextToText.from_pretrained(SEEING_MODEL).save_pretrained(folder)


def _write_rows(target: Path, rows: list[dict]) -> None:
    target.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def write_random_model(folder: Path, name: str) -> None:
    """A Qwen2 of the named shape, with one token a letter and made-up words for the rest. It seldom stops."""
    vocabulary, layers, width, mlp_width, heads, key_heads = RANDOM_MODELS[name]
    kind = Qwen2Config
    if name == "random-hybrid":
        kind = partial(
            AutoConfig.for_model, "qwen3_5_text", head_dim=128, linear_num_key_heads=8, linear_num_value_heads=8
        )
    config = kind(
        vocab_size=vocabulary,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=mlp_width,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        tie_word_embeddings=True,
        pad_token_id=0,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = ["<|endoftext|>", *ascii_letters, *(f"w{number}" for number in range(vocabulary))][:vocabulary]
    Qwen2Tokenizer(vocab={word: index for index, word in enumerate(words)}, merges=[]).save_pretrained(folder)
