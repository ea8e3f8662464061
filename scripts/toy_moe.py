"""A small mixture of experts, fitted to sort digits until it does so a quarter of the time.

python scripts/toy_moe.py FOLDER    writes the model, its prompts, and config.yaml for gspo-train
"""

import json
import random
import string
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3MoeConfig

DIGITS = 16
STOP_AT_ACCURACY = 0.25  # sampled, so that most groups hold both right and wrong responses
TOKENS = [*string.digits, "=", "<end>"]
CONFIG = f"""\
steps: 60
rewards: exact_match
model: {{name: model}}
data: {{path: prompts.jsonl, holdout: 256}}
rollout: {{prompts: 16, group_size: 8, max_new_tokens: {DIGITS + 4}}}
eval: {{samples: 4}}
"""


def problem(chance: random.Random) -> dict[str, str]:
    digits = chance.choices(string.digits, k=DIGITS)
    return {"prompt": "".join(digits) + "=", "answer": "".join(sorted(digits))}


def fit(tokenizer: PreTrainedTokenizerFast, chance: random.Random) -> torch.nn.Module:
    shape = Qwen3MoeConfig(
        vocab_size=len(TOKENS),
        hidden_size=64,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_experts=16,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        norm_topk_prob=True,
        max_position_embeddings=64,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(shape)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    accuracy = 0.0
    while accuracy < STOP_AT_ACCURACY:
        texts = ["{prompt}{answer}<end>".format(**problem(chance)) for _ in range(64)]
        ids = tokenizer(texts, return_tensors="pt")["input_ids"]
        output = model(ids[:, :-1], output_router_logits=True)
        logprobs = output.logits.log_softmax(-1).gather(2, ids[:, 1:, None])[:, DIGITS:, 0]
        (0.01 * output.aux_loss - logprobs.mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        accuracy = 0.8 * accuracy + 0.2 * logprobs.sum(1).exp().mean().item()
    return model


def main(folder: Path) -> None:
    core = Tokenizer(models.BPE({token: id for id, token in enumerate(TOKENS)}, []))
    core.decoder = decoders.Fuse()
    tokenizer, chance = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>"), random.Random(0)
    fit(tokenizer, chance).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    (folder / "prompts.jsonl").write_text("".join(json.dumps(problem(chance)) + "\n" for _ in range(2000)))
    (folder / "config.yaml").write_text(CONFIG)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
