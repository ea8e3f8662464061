"""`rollout.engine=vllm`: wake vLLM, give it the policy's weights, sample, and put it back to sleep.

vLLM runs inside this rank, and starts with no weights of its own.
"""

import gc
import os
import sys
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from packaging.specifiers import SpecifierSet

from gspo_trainer.config.schema import VllmConfig
from gspo_trainer.distributed.communicator import Communicator
from gspo_trainer.distributed.ranks import Ranks
from gspo_trainer.engines.base import BaseEngine, Budget, SequenceState
from gspo_trainer.engines.weight_sync import head_is_tied, merged_weights
from gspo_trainer.errors import UserError
from gspo_trainer.model.head import BANNED
from gspo_trainer.model.policy import Policy
from gspo_trainer.model.source import ModelSource
from gspo_trainer.pictures import ImageToken, Picture, pictures_among, vocabulary_ids
from gspo_trainer.types import SamplingParams

SUPPORTED = ">=0.32,<0.37"  # as the `vllm` extra has it
INSTALL = f"pip install 'vllm{SUPPORTED}'"
MOST_STEPS_IN_A_POLL = 16  # each poll costs the parallel group an exchange


class VllmEngine(BaseEngine):
    """The `Engine` that hands the work to vLLM."""

    def __init__(self, vllm: Any, policy: Policy, parallel_group: Communicator) -> None:
        """`vllm` is its `LLMEngine`. The ranks of the parallel group hold one tensor-parallel copy of the model."""
        super().__init__()
        self.vllm = vllm
        self.policy = policy
        self.parallel_group = parallel_group
        self._under_way: dict[str, SequenceState] = {}
        self._unsent: list[_Turn] = []
        self._withdrawn: list[str] = []
        self._processed: dict[Picture, Any] = {}  # for the turns that are being sent

    def load(self, weights_step: int) -> None:
        # The cache wakes last, so that the transfer has its memory to work in.
        torch.cuda.empty_cache()
        self.vllm.wake_up(["weights"])
        self.send_weights()
        torch.cuda.empty_cache()
        self.vllm.wake_up()
        self.vllm.reset_prefix_cache()
        if self.policy.vision:  # sleep has freed what it held
            self.vllm.reset_encoder_cache()
        self.weights_step = weights_step

    def enqueue(self, group: list[SequenceState]) -> None:
        needed = group[0].length + group[0].room
        limit = self.vllm.model_config.max_model_len
        if needed > limit:
            raise UserError(f"vLLM can hold {limit:,} tokens per sequence, not {needed:,}. Raise rollout.cache_gb.")
        for seq in group:
            name = self._name(seq)
            self._under_way[name] = seq
            sampling = replace(seq.sampling, ends_turn=None)
            is_streamed = seq.sampling.ends_turn is not None
            self._unsent.append(_Turn(name, seq.tokens, seq.room, _turn_seed(seq), sampling, is_streamed))

    def withdraw(self, seq: SequenceState) -> None:
        if self._under_way.pop(self._name(seq), None):
            self._withdrawn.append(self._name(seq))

    def step(self) -> list[SequenceState] | None:
        self._send_changes()
        if not self.vllm.has_unfinished_requests():
            return None
        for _ in range(MOST_STEPS_IN_A_POLL):
            if ended := self.vllm.step():
                break
        seqs = []
        for request in ended:
            if seq := self._under_way.get(request.request_id):  # the others are other members'
                (output,) = request.outputs
                pairs = zip(output.token_ids, output.logprobs, strict=True)
                seq.accept(output.token_ids, [choices[token].logprob for token, choices in pairs])
                seqs.append(seq)
                if request.finished:
                    del self._under_way[request.request_id]
                elif seq.turn_over:
                    self.withdraw(seq)
        return seqs

    def anyone_expects_work(self, expects_work: bool) -> bool:
        return any(self.parallel_group.all_gather(expects_work))

    def unload(self) -> None:
        for sequence in list(self.seqs):
            self.release(sequence)
        self._send_changes()
        self.vllm.sleep(level=2)  # which frees the weights and the cache

    def release_kept_memory(self) -> bool:
        return False

    def send_weights(self) -> None:
        """Replace vLLM's weights with the policy's, one tensor at a time."""
        self.vllm.collective_rpc("reload_weights", kwargs={"weights_iterator": merged_weights(self.policy)})
        if self.policy.device.type == "cpu":
            self.vllm.apply_model(_repack)

    def close(self) -> None:
        """Shut vLLM down piece by piece: its full shutdown would end the trainer's process group."""
        from vllm.distributed import destroy_model_parallel

        # Shut down asleep, it would unmap its GPU memory a second time.
        with suppress(RuntimeError):  # a run that has failed may leave no room, and its own error matters more
            torch.cuda.empty_cache()
            self.vllm.wake_up()
        self.vllm.engine_core._finalizer.detach()
        self.vllm.model_executor.shutdown()
        destroy_model_parallel()  # or the next run of a sweep would inherit this one's layout
        gc.unfreeze()  # vLLM froze all that was alive at its start, our model too

    def _name(self, seq: SequenceState) -> str:
        return f"{self.parallel_group.rank} {seq.number} {seq.turn_start}"

    def _send_changes(self) -> None:
        """Every member of a parallel group must give its vLLM the same requests in the same order."""
        for turns, withdrawn in self.parallel_group.all_gather((self._unsent, self._withdrawn)):
            for turn in turns:
                self.vllm.add_request(turn.name, self._prompt(turn.tokens), _settings(turn, self.policy))
            if withdrawn:
                self.vllm.abort_request(withdrawn)
        self._unsent = []
        self._withdrawn = []
        self._processed.clear()

    def _prompt(self, tokens: list[int]) -> dict[str, Any]:
        """Our ids as they are. vLLM processes each picture alone, for the tensors that its own encoder takes."""
        pictures, vision = pictures_among(tokens), self.policy.vision
        if not (pictures and vision):
            return {"type": "token", "prompt_token_ids": tokens}
        from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

        mark = vision.images.processor.tokenizer.convert_tokens_to_ids(vision.images.processor.image_token)
        places = (place for place, token in enumerate(tokens) if isinstance(token, ImageToken))
        ranges = []
        for picture in pictures:
            if picture not in self._processed:
                alone = {"prompt_token_ids": [mark], "multi_modal_data": {"image": [picture.open()]}}
                self._processed[picture] = self.vllm.renderer.render_cmpl([alone])[0]["mm_kwargs"]["image"][0]
            own = torch.tensor(list(islice(places, vision.images.expansion(picture.size).tokens)))
            is_image = torch.isin(torch.arange(int(own[0]), int(own[-1]) + 1), own)
            ranges.append(PlaceholderRange(int(own[0]), len(is_image), None if is_image.all() else is_image))
        return {
            "type": "multimodal",
            "prompt_token_ids": vocabulary_ids(tokens),
            "mm_kwargs": MultiModalKwargsItems({"image": [self._processed[picture] for picture in pictures]}),
            "mm_hashes": {"image": [picture.key for picture in pictures]},
            "mm_placeholders": {"image": ranges},
        }


def require_vllm(settings: VllmConfig, ranks: Ranks) -> None:
    """Import vLLM with our settings, or say what to install."""
    for count, what in ((ranks.count, "the rank count"), (ranks.samplers.count, "distributed.samplers")):
        if count % settings.tensor_parallel:
            raise UserError(f"vllm.tensor_parallel={settings.tensor_parallel} must divide {what}, {count}.")
    # vLLM reads some of these as it is imported.
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    defaults = {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
    if ranks.on_one_machine:
        defaults["VLLM_HOST_IP"] = "127.0.0.1"
        if sys.platform == "linux":
            defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    try:
        import vllm
    except ImportError as error:
        raise UserError(f"rollout.engine=vllm cannot import vLLM ({error}). Install it with: {INSTALL}") from None
    if not SpecifierSet(SUPPORTED).contains(vllm.__version__, prereleases=True):
        raise UserError(f"vLLM {vllm.__version__} is not supported. Install another with: {INSTALL}")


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
    if policy.vision:  # its processor needs the tokenizer
        arguments |= {"skip_tokenizer_init": False, "mm_processor_cache_gb": 0}
        arguments["mm_processor_kwargs"] = policy.vision.images.options
    elif source.images and type(policy.model.config) is not type(source.config):
        arguments["language_model_only"] = True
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


def samples_in_bf16(engine: Any) -> bool:
    """Whether vLLM computes in bf16, as it does for a family that it refuses in fp16."""
    return engine.model_config.dtype == torch.bfloat16


class _Turn(NamedTuple):
    """A turn as vLLM gets it. Its prefix cache finds what earlier turns have computed."""

    name: str
    tokens: list[int]
    room: int
    seed: int
    sampling: SamplingParams  # without `ends_turn`, which only the rank that owns the sequence needs
    is_streamed: bool  # so that its owner can end it at a stop string


def _start(name: str, arguments: dict[str, Any]) -> Any:
    """vLLM has its own list of families that it refuses in fp16, and checks it before it builds anything."""
    import vllm

    try:
        return vllm.LLM(name, **arguments).llm_engine
    except ValueError as error:
        if arguments["dtype"] != torch.float16 or "does not support float16" not in str(error):
            raise
    return vllm.LLM(name, **arguments | {"dtype": torch.bfloat16}).llm_engine


def _turn_seed(seq: SequenceState) -> int:
    """vLLM starts a new stream of random numbers for each turn, so each needs a seed of its own."""
    if not seq.ids:
        return seq.seed % 2**63
    return int(np.random.default_rng([seq.seed, len(seq.logprobs)]).integers(2**63))


def _settings(turn: _Turn, policy: Policy) -> Any:
    from vllm import sampling_params as vllm

    return vllm.SamplingParams(
        max_tokens=turn.room,
        temperature=turn.sampling.temperature,
        top_k=turn.sampling.truncation.top_k or 0,
        top_p=turn.sampling.truncation.top_p or 1.0,
        seed=turn.seed,
        stop_token_ids=sorted(turn.sampling.stop_ids),
        ignore_eos=True,  # or vLLM would add stop ids of its own
        logit_bias=dict.fromkeys(policy.transform.banned, BANNED) or None,
        logprobs=0,
        detokenize=False,
        output_kind=vllm.RequestOutputKind.DELTA if turn.is_streamed else vllm.RequestOutputKind.FINAL_ONLY,
    )


def _repack(model: Any) -> None:
    """On a CPU the head and the experts multiply by packed weights, which a reload does not pack again."""
    for name, module in model.named_modules():
        if name.endswith("lm_head"):
            module.quant_method.process_weights_after_loading(module)
        elif hasattr(module, "w13_weight"):
            module.quant_method.moe_kernel.fused_experts.process_weights_after_loading(module)
