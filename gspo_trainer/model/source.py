"""What can be known of a model before its weights load: config, tokenizer, context and stop ids."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer, GenerationConfig

from gspo_trainer.config.schema import ModelConfig
from gspo_trainer.errors import UserError


class ModelSource:
    """A model's config and tokenizer, checked to be those of a causal language model."""

    def __init__(self, settings: ModelConfig) -> None:
        self.name = str(settings.name)
        self.options = {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}
        folder = Path(self.name)
        if self.name.startswith((".", "/")) and not folder.is_dir():
            raise UserError(f"model.name: there is no folder {self.name}")
        if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
            raise UserError(f"{self.name} is a LoRA adapter: give it as model.adapter, and its base as model.name.")
        with self.explaining_failure():
            self.config = AutoConfig.from_pretrained(self.name, **self.options)
            self._require_causal_lm()
            self.tokenizer = AutoTokenizer.from_pretrained(self.name, **self.options)
        self.generation_config = GenerationConfig.from_model_config(self.config)
        with suppress(OSError):
            self.generation_config = GenerationConfig.from_pretrained(self.name, revision=settings.revision)

    @property
    def context_length(self) -> int | None:
        """The most tokens that the model takes, if its config says."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def stop_ids(self) -> frozenset[int]:
        """Every id that the tokenizer, the config or the generation config calls an end."""
        ids: set[Any] = set()
        for holder in (self.tokenizer, self.config.get_text_config(), self.generation_config):
            declared = getattr(holder, "eos_token_id", None)
            ids.update(declared if isinstance(declared, list) else [declared])
        return frozenset(ids - {None})

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        """Turn a failure to read the model's files into a one-line error."""
        try:
            yield
        except (OSError, ValueError) as error:
            reason = " ".join(str(error).split("\n\n")[0].split())
            raise UserError(f"Cannot load model.name={self.name}: {reason}") from None

    def _require_causal_lm(self) -> None:
        config = self.config
        if "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
            return
        saved_as = (config.architectures or [""])[0]
        # BERT and its kin have a causal class too, but their checkpoints attend both ways. The probe finds the rest.
        other_task = saved_as.endswith(("MaskedLM", "Classification", "QuestionAnswering", "PreTraining"))
        encoder = getattr(config, "is_encoder_decoder", False)
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or other_task or encoder:
            raise UserError(
                f"model.name={self.name} is a {saved_as or config.model_type}, not a causal language model. "
                "GSPO trains models that open with AutoModelForCausalLM, such as Qwen, Llama or GPT-2."
            )
