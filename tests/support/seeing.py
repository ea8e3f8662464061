"""A tiny random model of each family that takes images, and the plain way to ask one for log-probs."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import zoo
from PIL import Image
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from gspo_trainer.model.processor import NEEDS_TRANSFORMERS

ADDED = ["<image>", "<video>", "<boi>", "<eoi>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
IMAGE, VIDEO, BOI, EOI = range(len(tiny.TOKENS), len(tiny.TOKENS) + 4)
TEXT = tiny.SHAPE | {"vocab_size": len(tiny.TOKENS) + len(ADDED)}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.3}
QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWEN_TOWER |= {"patch_size": 2, "initializer_range": 0.3}
ROPE = {"rope_type": "default", "rope_theta": 100.0}
QWEN = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": BOI, "vision_end_token_id": EOI}
QWEN_PIXELS = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 2,
    "size": {"shortest_edge": 16, "longest_edge": 300},
}
SQUARE = {"height": 16, "width": 16}
# By the model's type: its config, its processor's settings, and what its chat template writes for an image.
FAMILIES = {
    "idefics3": (
        {"text_config": TEXT | {"model_type": "llama"}, "vision_config": TOWER, "image_token_id": IMAGE}
        | {"scale_factor": 2, "pad_token_id": tiny.PAD},
        {
            "processor_class": "Idefics3Processor",
            "image_seq_len": 4,
            "image_processor": {
                "image_processor_type": "Idefics3ImageProcessor",
                "size": {"longest_edge": 32},
                "max_image_size": {"longest_edge": 16},
                "do_image_splitting": False,
            },
        },
        "<image>",
    ),
    "llava": (
        {"text_config": TEXT | {"model_type": "llama"}, "image_token_id": IMAGE, "image_seq_length": 16}
        | {"vision_config": TOWER | {"model_type": "clip_vision_model"}},
        {
            "processor_class": "LlavaProcessor",
            "patch_size": 4,
            "vision_feature_select_strategy": "default",
            "num_additional_image_tokens": 1,
            "image_processor": {"image_processor_type": "CLIPImageProcessor", "size": SQUARE, "crop_size": SQUARE},
        },
        "<image>",
    ),
    "gemma3": (
        {"text_config": TEXT | zoo.GEMMA, "vision_config": TOWER, "mm_tokens_per_image": 16}
        | {"image_token_index": IMAGE, "boi_token_index": BOI, "eoi_token_index": EOI},
        {
            "processor_class": "Gemma3Processor",
            "image_seq_length": 16,
            "image_processor": {"image_processor_type": "Gemma3ImageProcessor", "size": SQUARE},
        },
        "<boi>",
    ),
    "qwen2_5_vl": (
        {"text_config": TEXT | {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1]}}, **QWEN}
        | {"vision_config": QWEN_TOWER | {"window_size": 8, "fullatt_block_indexes": [1]}},
        {"processor_class": "Qwen2_5_VLProcessor", "image_processor": QWEN_PIXELS},
        "<boi><image><eoi>",
    ),
    "qwen3_vl": (
        {"text_config": TEXT | {"head_dim": 16, "rope_parameters": ROPE | {"mrope_section": [4, 2, 2]}}, **QWEN}
        | {"vision_config": QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}},
        {"processor_class": "Qwen3VLProcessor", "image_processor": QWEN_PIXELS},
        "<boi><image><eoi>",
    ),
    "qwen3_5": (
        {
            "text_config": TEXT
            | zoo.DELTA_NET
            | {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
            "vision_config": QWEN_TOWER | {"num_position_embeddings": 16},
            **QWEN,
        },
        {"processor_class": "Qwen3VLProcessor", "image_processor": QWEN_PIXELS},
        "<boi><image><eoi>",
    ),
}
# As LLaVA's does, it shows nothing of a text that is not in a list of parts.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def save(folder, model_type, text=None):
    pytest.importorskip("transformers", minversion=NEEDS_TRANSFORMERS)
    settings, processor, mark = FAMILIES[model_type]
    torch.manual_seed(0)
    settings = copy.deepcopy(settings | {"text_config": settings["text_config"] | (text or {})})
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, **settings))
    for name, weight in model.named_parameters():
        if "mm_input_projection" in name:  # Gemma's starts at 0, which would hide the image
            torch.nn.init.normal_(weight, std=0.3)
    model.generation_config.update(eos_token_id=tiny.STOP_IDS)
    model.save_pretrained(folder)
    plain = tiny.tokenizer()
    plain.add_special_tokens({"additional_special_tokens": ADDED})
    named = {"image_token": "<image>", "video_token": "<video>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer,
        chat_template=TEMPLATE.replace("IMAGE", mark),
        extra_special_tokens=named,
        **{name: getattr(plain, name) for name in ("unk_token", "bos_token", "eos_token", "pad_token")},
    ).save_pretrained(folder)
    (Path(folder) / "processor_config.json").write_text(json.dumps(processor))
    return str(folder)


def image(seed, width=16, height=12):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def load(folder, device="cpu"):
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model.to(device).eval()


def logprobs(model, processor, ids, images, first, temperature=1.0):
    """Of the ids from `first` on, by the model's own forward from pixels. It may not sample an image or video token."""
    input_ids = torch.tensor([ids], device=model.device)
    inputs = {}
    if images:
        inputs = dict(processor(text=[processor.image_token * len(images)], images=[images], return_tensors="pt"))
        inputs = {name: value.to(model.device) for name, value in inputs.items()}
        inputs |= {name: (input_ids == IMAGE).long() for name in inputs if name.endswith("token_type_ids")}
    inputs |= {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
    logits = model(**inputs, use_cache=False).logits[0, first - 1 : -1].double() / temperature
    banned = [IMAGE, VIDEO] if hasattr(model.config, "video_token_id") else [IMAGE]
    logits = logits.index_fill(1, torch.tensor(banned, device=model.device), -torch.inf)
    return logits.log_softmax(-1)[range(len(logits)), ids[first:]]


def around(folder, text_folder):
    """A LLaVA whose language model and tokenizer are those in the other folder, and the id of its image token."""
    tokens, text_model = AutoTokenizer.from_pretrained(text_folder), AutoModelForCausalLM.from_pretrained(text_folder)
    tokens.add_special_tokens({"additional_special_tokens": ["<image>"]})
    settings, processor, _ = FAMILIES["llava"]
    image_id = tokens.convert_tokens_to_ids("<image>")
    text_model.resize_token_embeddings(len(tokens), mean_resizing=False)
    config = {"text_config": text_model.config.to_dict(), "image_token_id": image_id}
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model("llava", **copy.deepcopy(settings) | config))
    model.get_decoder().load_state_dict(text_model.model.state_dict())
    model.lm_head.load_state_dict(text_model.lm_head.state_dict())
    model.save_pretrained(folder)
    tokens.save_pretrained(folder)
    (Path(folder) / "processor_config.json").write_text(json.dumps(processor))
    return str(folder), image_id
