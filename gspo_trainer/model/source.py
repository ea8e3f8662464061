"""What can be known of a model without loading it: config, tokenizer, context, stop ids, and its weights' digest."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from gspo_trainer.config.schema import ModelConfig
from gspo_trainer.errors import UserError, summary
from gspo_trainer.model.processor import ImageProcessor, can_see
from gspo_trainer.model.tokens import ResponseTokens, declared_stop_ids, undeclared_end_of_turn

ADAPTER_WEIGHTS = "adapter_model.safetensors"
VALUES_A_TENSOR = 64  # that go into a digest


class ModelSource:
    """A model's config and tokenizer, checked to be those of a causal language model.

    A tokenizer, chat template or generation config that was saved with the adapter replaces the model's. `chat` says
    whether prompts get the chat template. `format_1_tokens` keeps the tokenizer, the stop tokens and the responses'
    text as they were for a run that began in format 1.
    """

    def __init__(self, settings: ModelConfig, chat: bool = True, format_1_tokens: bool = False) -> None:
        self.format_1_tokens = format_1_tokens
        self.name = str(settings.name)
        self.revision = settings.revision
        self.options = {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}
        folder = Path(self.name)
        if self.name.startswith((".", "/")) and not folder.is_dir():
            raise UserError(f"model.name: there is no folder {self.name}")
        if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
            raise UserError(f"{self.name} is a LoRA adapter: give it as model.adapter, and its base as model.name.")
        if (folder / "state.json").exists() and not (folder / "config.json").exists():
            raise UserError(
                f"{self.name} is a checkpoint. Write it as a model first: gspo-export {self.name} NEW_FOLDER"
            )
        with self.explaining_failure():
            self.config = AutoConfig.from_pretrained(self.name, **self.options)
            self._require_causal_lm()
            self.tokenizer = AutoTokenizer.from_pretrained(self.name, **self.options)
        self.images = None
        if can_see(self.config):
            self.images = ImageProcessor(self.name, self.config, self.tokenizer, self.options, settings.processor)
        elif settings.vision or settings.train_vision or settings.processor:
            raise UserError(f"{self.name} takes no images. Leave model.vision, train_vision and processor out.")
        has_text_class = type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING
        if self.images and (settings.vision or settings.train_vision or not has_text_class):
            self.images.is_used = True
            template = self.images.processor.chat_template
            if template and not (has_text_class and self.tokenizer.chat_template):
                self.tokenizer.chat_template = template
        self.generation_config = GenerationConfig.from_model_config(self.config)
        with suppress(OSError):
            self.generation_config = GenerationConfig.from_pretrained(self.name, revision=settings.revision)
        self.adapter_files: list[str] = []  # what the adapter brought, in words
        if settings.adapter and not format_1_tokens:
            self._take_adapter_files(settings.adapter)
        self.stop_ids = declared_stop_ids(self.tokenizer, self.config.get_text_config(), self.generation_config)
        self.added_stop_id = None
        if chat and self.tokenizer.chat_template and not format_1_tokens:
            self.added_stop_id = undeclared_end_of_turn(self.tokenizer, self.stop_ids)
        if self.added_stop_id is not None:
            self.stop_ids |= {self.added_stop_id}

    @property
    def sees(self) -> bool:
        """Whether the model is loaded with its image encoder."""
        return self.images is not None and self.images.is_used

    @property
    def model_class(self) -> Any:
        """What loads the model."""
        return AutoModelForImageTextToText if self.sees else AutoModelForCausalLM

    @property
    def context_length(self) -> int | None:
        """The most tokens that the model takes, if its config says."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def response_tokens(self) -> ResponseTokens:
        """How this model's responses end, and how they become text."""
        return ResponseTokens(self.tokenizer, self.stop_ids, hides_special=self.format_1_tokens)

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        """Turn a failure to read the model's files into a one-line error."""
        try:
            yield
        except SafetensorError as error:
            raise UserError(
                f"Cannot load model.name={self.name}: its weights are damaged ({error}). "
                "If it is a run's final model, gspo-export writes it again from the checkpoint."
            ) from None
        except (OSError, ValueError) as error:
            reason = " ".join(str(error).split("\n\n")[0].split())
            if "trust_remote_code" in str(error):
                reason = (
                    "it comes with Python code. If you trust that, add model.trust_remote_code=true to this command, "
                    "or --trust-remote-code to gspo-export."
                )
            raise UserError(f"Cannot load model.name={self.name}: {reason}") from None

    def _take_adapter_files(self, adapter: str) -> None:
        try:
            if saved_file(adapter, "tokenizer.json") or saved_file(adapter, "tokenizer_config.json"):
                base_template = self.tokenizer.chat_template
                self.tokenizer = AutoTokenizer.from_pretrained(
                    adapter, config=self.config, trust_remote_code=self.options["trust_remote_code"]
                )
                self.tokenizer.chat_template = self.tokenizer.chat_template or base_template
                self.adapter_files.append("tokenizer")
            if template := saved_file(adapter, "chat_template.jinja"):
                self.tokenizer.chat_template = Path(template).read_text(encoding="utf-8")
                self.adapter_files.append("chat template")
            if saved_file(adapter, "generation_config.json"):
                self.generation_config = GenerationConfig.from_pretrained(adapter)
                self.adapter_files.append("generation config")
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot load the files saved with model.adapter={adapter}: {summary(error)}") from None

    def _require_causal_lm(self) -> None:
        config = self.config
        if "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}) or can_see(config):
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


def saved_file(adapter: str | None, name: str, revision: str | None = None) -> str | None:
    """The path of one of an adapter's or a model's files, or None if there is no such thing."""
    if adapter:
        with suppress(OSError, ValueError):
            return cached_file(adapter, name, revision=revision)
    return None


def fingerprints(model: ModelConfig) -> dict[str, str]:
    """A digest of the starting weights, by the setting that names them. Call this once they have loaded.

    It reads their files, so that type and quantization make no difference.
    """
    adapter = [cached_file(model.adapter, ADAPTER_WEIGHTS)] if model.adapter else []
    return {"model.name": _digest(_weight_files(str(model.name), model.revision)), "model.adapter": _digest(adapter)}


def _weight_files(name: str, revision: str | None) -> list[str]:
    try:
        return [cached_file(name, SAFE_WEIGHTS_NAME, revision=revision)]
    except OSError:
        index = Path(cached_file(name, SAFE_WEIGHTS_INDEX_NAME, revision=revision))
        shards = set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values())
        return [cached_file(name, shard, revision=revision) for shard in shards]


def _digest(files: list[str]) -> str:
    values = {}
    for path in files:
        with safe_open(path, "pt") as file:
            for key in file.offset_keys():
                values[key] = file.get_tensor(key).flatten()[:VALUES_A_TENSOR].float().tolist()
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
