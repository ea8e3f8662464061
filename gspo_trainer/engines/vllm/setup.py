"""Finding vLLM, and starting it inside this rank with no weights of its own."""

import os
import sys
from typing import Any

import torch
from packaging.specifiers import SpecifierSet

from gspo_trainer.config.schema import VllmConfig
from gspo_trainer.engines.budget import Budget
from gspo_trainer.errors import UserError
from gspo_trainer.model.merged import head_is_tied
from gspo_trainer.model.policy import Policy
from gspo_trainer.model.source import ModelSource
from gspo_trainer.runtime.ranks import Ranks

SUPPORTED = ">=0.32,<0.36"  # as the `vllm` extra has it
INSTALL = f"pip install 'vllm{SUPPORTED}'"


def require_vllm(settings: VllmConfig, ranks: Ranks) -> None:
    """Import vLLM with our settings, or say what to install."""
    for count, what in ((ranks.count, "the rank count"), (ranks.samplers.count, "distributed.samplers")):
        if count % settings.tensor_parallel:
            raise UserError(f"vllm.tensor_parallel={settings.tensor_parallel} must divide {what}, {count}.")
    _set_environment(ranks)
    try:
        import vllm
    except ImportError as error:
        raise UserError(f"rollout.engine=vllm cannot import vLLM ({error}). Install it with: {INSTALL}") from None
    if not SpecifierSet(SUPPORTED).contains(vllm.__version__, prereleases=True):
        raise UserError(f"vLLM {vllm.__version__} is not supported. Install another with: {INSTALL}")


def _set_environment(ranks: Ranks) -> None:
    """vLLM reads some of these as it is imported."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    defaults = {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
    if ranks.on_one_machine:
        defaults["VLLM_HOST_IP"] = "127.0.0.1"
        if sys.platform == "linux":
            defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def start_vllm(settings: VllmConfig, source: ModelSource, policy: Policy, budget: Budget, ranks: Ranks) -> Any:
    """vLLM's `LLMEngine`, asleep. All ranks call this together."""
    on_gpu = policy.device.type == "cuda"
    overrides: dict[str, Any] = {"head_dtype": "float32"}
    if not head_is_tied(policy):
        overrides["tie_word_embeddings"] = False
    if len(policy.head.weight) != source.config.get_text_config().vocab_size:
        raise UserError("model.adapter changes the size of the vocabulary, so it needs rollout.engine=native.")
    arguments = {
        **source.options,
        "dtype": policy.compute_dtype,
        "hf_overrides": overrides,
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",  # at the sampling temperature
        "distributed_executor_backend": "external_launcher" if ranks.count > 1 else "uni",
        "tensor_parallel_size": settings.tensor_parallel,
        "enable_prefix_caching": True,
        "enable_sleep_mode": on_gpu,
        "enforce_eager": not on_gpu,
        "max_num_seqs": budget.rows,
        "max_model_len": -1,  # as long as the cache can hold
        "kv_cache_memory_bytes": budget.cache_bytes,  # this also turns off the extensible cache of 0.34 and later
        "gpu_memory_utilization": 0.01,  # with the cache's size given, this is only the least that must be free
    }
    torch.cuda.empty_cache()
    try:
        engine = _start(source.name, arguments | settings.args)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # vLLM refuses a model, a device or an argument in many ways
        reason = " ".join(str(error).split())[:500]
        raise UserError(
            f"vLLM cannot start ({type(error).__name__}: {reason}). "
            "VLLM_LOGGING_LEVEL=INFO shows more; rollout.engine=native does without it."
        ) from None
    engine.sleep(level=2)
    return engine


def _start(name: str, arguments: dict[str, Any]) -> Any:
    """vLLM has its own list of families that it refuses in fp16, and checks it before it builds anything."""
    import vllm

    try:
        return vllm.LLM(name, **arguments).llm_engine
    except ValueError as error:
        if arguments["dtype"] != torch.float16 or "does not support float16" not in str(error):
            raise
    return vllm.LLM(name, **arguments | {"dtype": torch.bfloat16}).llm_engine


def samples_in_bf16(engine: Any) -> bool:
    """Whether vLLM computes in bf16, as it does for a family that it refuses in fp16."""
    return engine.model_config.dtype == torch.bfloat16
