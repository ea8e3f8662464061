"""The built-in `reward_model`: any Hugging Face sequence classifier."""

import os
from collections import defaultdict
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from gspo_trainer.errors import UserError
from gspo_trainer.model.loading import DTYPES
from gspo_trainer.rewards.builtin.answers import text_to_rate
from gspo_trainer.runtime.out_of_memory import OutOfMemory, on_this_rank_alone

NO_LENGTH_LIMIT = 1 << 30


class RewardModel:
    """Scores with the single logit of a one-output model, or the probability of `label`.

    A text over the model's length limit loses its start, so that the response is what gets judged. A response whose
    thinking was never closed scores 0, or the lowest logit of its prompt's other responses if that is below 0.
    """

    def __init__(
        self,
        model: str,
        label: str | int | None = None,
        output: str | None = None,
        include_prompt: bool = True,
        chat: bool = True,
        pair: bool = False,
        max_length: int | None = None,
        batch_size: int = 16,
        device: str | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        precision: str | None = None,
        answer_only: bool = False,
        is_penalty: bool = False,
    ) -> None:
        if output not in (None, "probability", "logit"):
            raise UserError(f"reward_model: output must be probability or logit, not '{output}'.")
        if batch_size < 1 or (pair and not include_prompt):
            raise UserError("reward_model: batch_size must be at least 1, and pair needs include_prompt.")
        if precision not in (None, *DTYPES):
            raise UserError(f"reward_model: precision must be one of {', '.join(DTYPES)}, not '{precision}'.")

        self._device = _choose_device(device)
        default_dtype = torch.float32 if self._device.type == "cpu" else "auto"  # "auto" is as the model was saved
        dtype = DTYPES[precision] if precision else default_dtype
        options = {"revision": revision, "trust_remote_code": trust_remote_code}
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(model, **options)
            classifier, report = AutoModelForSequenceClassification.from_pretrained(
                model, dtype=dtype, use_safetensors=True, use_kernels=False, output_loading_info=True, **options
            )
        except (OSError, ValueError) as error:
            raise UserError(f"reward_model: cannot load {model}: {str(error).splitlines()[0]}") from None
        if report["missing_keys"]:
            raise UserError(f"reward_model: {model} is not a trained sequence classifier; its head would be random.")
        self._tokenizer.truncation_side = "left"
        self._tokenizer.padding_side = "right"
        self._model = classifier.to(self._device).eval()

        config = classifier.config
        self._label = _label_index(config, label)
        self._output = output or ("logit" if config.num_labels == 1 else "probability")
        self._include_prompt = include_prompt
        self._pair = pair
        self._answer_only = answer_only
        self._is_penalty = is_penalty
        self._chat = chat and not pair and bool(self._tokenizer.chat_template)
        positions = getattr(config, "max_position_embeddings", None)
        self._max_length = min(filter(None, [max_length, self._tokenizer.model_max_length, positions, NO_LENGTH_LIMIT]))
        # A decoder finds its last token by the config's pad id, so it can be batched only if the two agree.
        pad_id = self._tokenizer.pad_token_id
        can_batch = pad_id is not None and pad_id == config.get_text_config().pad_token_id
        self._batch_size = batch_size if can_batch else 1

    def __call__(self, prompts: list[Any], completions: list[Any], prompt_text: list[Any] | None = None) -> list[float]:
        """Score a batch of responses, with the arguments of a TRL reward."""
        prompt_text = prompt_text or [""] * len(prompts)
        texts = {}
        for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            response = text_to_rate(completion, str(prompt_text[index]), self._answer_only)
            if response is not None:
                texts[index] = self._text(prompt, response)
        scores = dict(zip(texts, self._classify(list(texts.values())), strict=True))

        # Logits can be negative, and a plain 0 would then teach the model never to finish thinking.
        worst: defaultdict[str, float] = defaultdict(lambda: float(self._is_penalty))
        for index, score in scores.items():
            prompt = str(prompts[index])
            worst[prompt] = (max if self._is_penalty else min)(worst[prompt], score)
        return [scores.get(index, worst[str(prompt)]) for index, prompt in enumerate(prompts)]

    @torch.no_grad()
    def _classify(self, texts: list[str | tuple[str, str]]) -> list[float]:
        # Texts of similar length need little padding.
        order = sorted(range(len(texts)), key=lambda index: len("".join(texts[index])))
        scores = torch.empty(len(texts))
        for start in range(0, len(order), self._batch_size):
            batch = order[start : start + self._batch_size]
            inputs = self._tokenizer(
                [texts[index] or " " for index in batch],
                add_special_tokens=not self._chat,
                padding=len(batch) > 1,
                truncation=True,
                max_length=self._max_length,
                return_tensors="pt",
            )
            scores[batch] = self._scores_from(self._logits(inputs)).cpu()
        return scores.tolist()

    def _logits(self, inputs: Any) -> torch.Tensor:
        try:
            with on_this_rank_alone():
                return self._model(**inputs.to(self._device)).logits.float()
        except OutOfMemory:
            raise UserError(
                "Out of memory while scoring. Lower reward_model's batch_size or max_length, or set its device."
            ) from None

    def _text(self, prompt: Any, response: str) -> str | tuple[str, str]:
        """Write what the classifier reads: one text, or the prompt and the response as a pair."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if messages[-1]["role"] == "assistant":  # the response continues that message
            response = messages[-1]["content"] + response
            messages = messages[:-1]
        if self._pair:
            return "\n\n".join(message["content"] for message in messages), response

        if not self._include_prompt:
            messages = []
        messages = [*messages, {"role": "assistant", "content": response}]
        if self._chat:
            return self._tokenizer.apply_chat_template(messages, tokenize=False)
        # A response to raw text continues it; one that does not bring its own space gets a break.
        continues = isinstance(prompt, str) and not response[:1].isalnum()
        separator = "" if continues else "\n\n"
        return separator.join(message["content"] for message in messages)

    def _scores_from(self, logits: torch.Tensor) -> torch.Tensor:
        if self._output == "logit":
            return logits[:, self._label]
        independent_labels = logits.shape[1] == 1 or self._model.config.problem_type == "multi_label_classification"
        probabilities = logits.sigmoid() if independent_labels else logits.softmax(-1)
        return probabilities[:, self._label]


def _choose_device(name: str | None) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    try:
        device = torch.device(name or ("cuda" if gpus else "cpu"))
    except RuntimeError:
        raise UserError(f"reward_model: device must be such as cpu, cuda or cuda:1, not '{name}'.") from None
    if device.type != "cuda":
        return device
    if (device.index or 0) >= gpus:
        raise UserError(f"reward_model: there is no device '{name}'; {gpus} GPUs are visible.")
    if device.index is not None:
        return device
    # A bare "cuda" means the current GPU, which changes when the rank takes its own.
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    return torch.device("cuda", local_rank % gpus)


def _label_index(config: Any, label: str | int | None) -> int:
    if label is None and config.num_labels == 1:
        return 0
    for index, name in config.id2label.items():
        if label == index or str(label).casefold() == name.casefold():
            return int(index)
    raise UserError(f"reward_model: args.label must be one of {', '.join(config.id2label.values())}, not {label}.")
