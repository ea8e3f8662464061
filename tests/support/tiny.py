"""Tiny real models and tokenizers, with random weights, saved as a user's model folder would be."""

import string

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

SPECIAL = ["<unk>", "<s>", "</s>", "<pad>"]
TOKENS = [*SPECIAL, *string.digits, *string.ascii_lowercase, *" \n+-*/=?!:;.,'\"()[]<>#_", "ab"]
BOS, EOS, PAD = 1, 2, 3
# With these too, a random model's responses end at many different lengths.
STOP_IDS = [EOS, *(TOKENS.index(mark) for mark in "!;.")]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
SHAPE = {
    "vocab_size": len(TOKENS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,  # large enough that attention and position matter
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": PAD,
}


def tokenizer(adds_bos=False, pad_token="<pad>", chat_template=CHAT_TEMPLATE):
    """One token a character, but for "ab", which it merges."""
    core = Tokenizer(models.BPE({token: id for id, token in enumerate(TOKENS)}, [("a", "b")], unk_token="<unk>"))
    core.normalizer, core.decoder = normalizers.Lowercase(), decoders.Fuse()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": pad_token}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat_template, **special)


def model(model_type="llama", **settings):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SHAPE | settings)).eval()


def save(folder, model_type="llama", dtype=torch.float32, generation=None, tokens=None, **settings):
    """Write a model folder and return its path. `generation` goes into its generation config."""
    made = model(model_type, **settings).to(dtype)
    made.generation_config.update(**{"eos_token_id": STOP_IDS} | (generation or {}))
    made.save_pretrained(folder)
    (tokens or tokenizer()).save_pretrained(folder)
    return str(folder)


def save_classifier(folder, **settings):
    """A reward model with one output."""
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", num_labels=1, **SHAPE | settings)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)
