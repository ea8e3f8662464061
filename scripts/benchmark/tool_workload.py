"""The `tools` workload: a slow tool, and a model that calls it at the end of every turn.

No small trained model calls a tool reliably enough to give both trainers the same work.
"""

import math
import random
import time
from pathlib import Path

import torch
import trl
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TURNS, MEAN_TURN_TOKENS, LONGEST_WAIT_SECONDS = 3, 32, 2.0
CALL = '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>'
FEATURE = 10_000.0  # so large that the random layers add next to nothing
_draw = random.Random(0)


def wait() -> str:
    """Wait for news."""
    time.sleep(_draw.uniform(0, LONGEST_WAIT_SECONDS))
    return "Nothing yet."


def write_calling_model(folder: Path, like: str) -> None:
    """A random model with another's shape and tokenizer. A turn is random words, then the call as one token."""
    tokenizer = AutoTokenizer.from_pretrained(like)
    tokenizer.chat_template = (Path(trl.__file__).with_name("chat_templates") / "qwen2_5.jinja").read_text()
    tokenizer.add_tokens([CALL])
    call = tokenizer.convert_tokens_to_ids(CALL)
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(like, vocab_size=len(tokenizer), tie_word_embeddings=False)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    normed = math.sqrt(config.hidden_size)  # what the last norm makes of a lone large feature
    with torch.no_grad():
        embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        embedding[:, 0] = FEATURE  # every token has it, so the head's first column is a bias
        embedding[call, 1] = FEATURE
        head[:, :2] = 0
        head[list(tokenizer.added_tokens_decoder), 0] = -30 / normed
        head[call, 0] = math.log(len(tokenizer) / MEAN_TURN_TOKENS) / normed
        head[tokenizer.eos_token_id, 1] = 100 / normed
        call_chance = model(torch.tensor([[100, 200]])).logits[0, -1].softmax(-1)[call].item()
    assert 0.8 < call_chance * MEAN_TURN_TOKENS < 1.2, f"turns would have {1 / call_chance:.0f} tokens"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
