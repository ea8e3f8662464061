"""One tiny random model of every architecture that docs/models.md lists."""

from typing import NamedTuple

import tiny

WINDOW = 6  # shorter than the tests' sequences
EXPERTS = 4


class Family(NamedTuple):
    title: str
    settings: dict
    fast: bool = True
    experts: bool = False


GEMMA = {
    "head_dim": 8,
    "query_pre_attn_scalar": 12,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
}
DELTA_NET = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "shared_expert_intermediate_size": 16,
}
FAMILIES = {
    "llama": Family("Llama", {}),
    "qwen2": Family("Qwen2", {"tie_word_embeddings": True}),
    "qwen3": Family("Qwen3", {"head_dim": 16}),
    "qwen3_moe": Family(
        "Qwen3-MoE", {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 16}, experts=True
    ),
    "mixtral": Family(
        "Mixtral", {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "router_jitter_noise": 0.5}, experts=True
    ),
    "mistral": Family("Mistral", {"sliding_window": WINDOW}),
    # Caps this low bend a tiny model's scores and logits.
    "gemma2": Family("Gemma 2", GEMMA | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    "gemma3_text": Family("Gemma 3", GEMMA),
    "phi3": Family("Phi-3", {"original_max_position_embeddings": 256}),
    "granite": Family(
        "Granite",
        {"logits_scaling": 2.0, "attention_multiplier": 0.25, "embedding_multiplier": 3.0, "residual_multiplier": 0.5},
    ),
    "cohere": Family("Cohere", {"logit_scale": 0.5}),
    "gpt2": Family("GPT-2", {"scale_attn_by_inverse_layer_idx": True}),
    "deepseek_v3": Family(
        "DeepSeek-V3",
        {
            "num_key_value_heads": 4,
            "q_lora_rank": 16,
            "kv_lora_rank": 16,
            "qk_rope_head_dim": 4,
            "qk_nope_head_dim": 8,
            "v_head_dim": 8,
            "first_k_dense_replace": 1,
            "n_routed_experts": EXPERTS,
            "num_experts_per_tok": 2,
            "n_group": 2,
            "topk_group": 1,
            "moe_intermediate_size": 16,
        },
        experts=True,
    ),
    "qwen3_5_text": Family("Qwen3.5", DELTA_NET),
    "qwen3_next": Family(
        "Qwen3-Next",
        DELTA_NET | {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
        experts=True,
    ),
    "lfm2": Family("LFM2", {"layer_types": ["conv", "full_attention"]}, fast=False),
}


def save(folder, model_type, **settings):
    return tiny.save(folder, model_type, **FAMILIES[model_type].settings | settings)
