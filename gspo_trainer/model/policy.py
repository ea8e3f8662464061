"""A Hugging Face causal language model, seen as a function from responses to their log-probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from gspo_trainer.model.attention import IMPLEMENTATION, Attend, FlashAttention, PackedAttention
from gspo_trainer.model.delta_net import TreeRecurrence, adopt_delta_nets, by_kind
from gspo_trainer.model.experts import ExpertsForward, fused_experts
from gspo_trainer.model.fused import FusedLayers
from gspo_trainer.model.head import ChunkedHead, LogitTransform, default_kept_logits, entropy
from gspo_trainer.model.kernels import Kernel, Kernels
from gspo_trainer.model.linear import Linear, adopt_linear_layers
from gspo_trainer.model.packing import Layout, packed_layout, padded_layout, response_mask
from gspo_trainer.model.rounding import RoundedWeights
from gspo_trainer.model.tree import Span
from gspo_trainer.model.trunk import Trunk
from gspo_trainer.model.vision import Vision, encoder_modules, tokens_ahead
from gspo_trainer.pictures import ImageToken, vocabulary_ids
from gspo_trainer.types import ModelInput, Response, Subgroup, responses_in

ONE_TOKEN = [Subgroup(ModelInput([0]), [Response.all_sampled([0])])]  # a pass that shows what the layers do


@dataclass(frozen=True)
class FastPaths:
    """The fast paths in use. With none, everything goes through the model's own forward and cache."""

    chunked_head: bool = False
    shared_prompt: bool = False
    shared_cache: bool = False
    grouped_experts: bool = False  # only a model with fused experts has it
    padded_prompts: bool = False  # only the plain sampler needs it
    fused_layers: bool = False
    joined_projections: bool = False  # in the snapshot


class Policy(nn.Module):
    """The model under training. Calling it gives the log-probs of responses, by the fast paths that are on."""

    def __init__(
        self, model: Any, compute_dtype: torch.dtype, device: torch.device, vision: Vision | None = None
    ) -> None:
        super().__init__()
        # Never in training mode: dropout would make the ratio differ from 1 with unchanged weights.
        self.model = model.eval()
        self.compute_dtype = compute_dtype
        self.device = device
        self.vision = vision
        self.fast_paths = FastPaths()
        self.kernels = Kernels()
        self.trunk: Trunk | None = None  # while the passes that share it run
        self.teachers_bytes = 0  # that teachers hold of its device throughout
        self.compiled = False
        self.recomputes_layers = False
        self.transform = LogitTransform.of(model.config.get_text_config())
        if vision:  # a later pass would take such a token for a picture's
            ids: set[Any] = {getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video")}
            self.transform = replace(self.transform, banned=tuple(ids.intersection(range(len(self.head.weight)))))
        self._own_attention = self.language_model.config._attn_implementation
        self.rounded = RoundedWeights()
        self.kept_logits = default_kept_logits(device)
        adopt_linear_layers(model, self.rounded, self.kernels)
        self.fused = FusedLayers(self.language_model, self.kernels)
        for module in self.head.modules():
            vars(module)["is_head"] = True
        self._experts = ExpertsForward(self.kernels)
        for experts in fused_experts(model):
            experts.forward = partial(self._experts, experts)
        self.delta_nets = adopt_delta_nets(model)
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                # It reads token ids on the host, which no CUDA graph can, to give advice that does not apply.
                module.warn_if_padding_and_no_attention_mask = lambda *inputs: None

    @property
    def language_model(self) -> Any:
        """The model without any image encoder, which the fast paths leave alone."""
        return self.model.get_decoder() if self.vision else self.model

    @property
    def head(self) -> nn.Linear:
        """The layer that turns hidden states into logits."""
        return self.model.get_output_embeddings()

    @property
    def width(self) -> int:
        """The size of a token's embedding."""
        return self.model.get_input_embeddings().weight.shape[1]

    @property
    def layers(self) -> list[nn.Module]:
        """The repeated blocks: the unit of sharding and of activation checkpointing."""
        names = self.model._no_split_modules or ()
        blocks = []
        for module in self.language_model.modules():
            if any(ancestor.__name__ in names for ancestor in type(module).__mro__):
                blocks.append(module)
        nested = {inner for block in blocks for inner in block.modules() if inner is not block}
        return [block for block in blocks if block not in nested]

    def trained_weights(self) -> dict[str, nn.Parameter]:
        """The weights that the optimizer steps, by the names that checkpoints give them."""
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def compute_weights(self) -> set[nn.Parameter]:
        """Weights that only ever act in the compute type: the matrices inside the layers."""
        weights = nn.ModuleList(self.layers).parameters()
        return {weight for weight in weights if weight.ndim > 1 and weight.is_floating_point()}

    def dithered_weights(self) -> set[Tensor]:
        """Those that a pass rounds with `dithered`. Autocast rounds any others to the nearest value."""
        linear = {module.weight for module in self.modules() if isinstance(module, Linear)}
        in_experts = nn.ModuleList(fused_experts(self)).parameters()
        return linear | {weight for weight in in_experts if weight.ndim == 3}

    def use(self, fast_paths: FastPaths) -> None:
        """Turn these fast paths on, and all others off."""
        if fast_paths.shared_prompt != self.fast_paths.shared_prompt:
            attention = IMPLEMENTATION if fast_paths.shared_prompt else self._own_attention
            self.language_model.set_attn_implementation(attention)
        self.fused.use(fast_paths.fused_layers)
        self._experts.grouped = fast_paths.grouped_experts
        self.fast_paths = fast_paths

    def autocast(self) -> torch.autocast:
        """Products run in the compute type. Embeddings, norms, the residual stream and the logits stay in fp32."""
        if self.compute_dtype == torch.float32:
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, self.compute_dtype, cache_enabled=False)

    def hidden_states(self, **inputs: Any) -> Tensor:
        """The input of the head, as [rows * tokens, width]."""
        with self.autocast():
            return self.model.base_model(**self._with_features(inputs), use_cache=False).last_hidden_state.flatten(0, 1)

    def logits(self, hidden: Tensor) -> Tensor:
        """The logits for hidden states, as the model's own forward would give them."""
        with self.autocast():
            return self.transform.apply_(self.head(hidden))

    def layout(self, subgroups: Sequence[Subgroup]) -> Layout:
        """The subgroups as inputs for the model: a prefix tree if it can take one, and otherwise padded."""
        if not self.fast_paths.shared_prompt:
            return padded_layout(subgroups, self.device, self.vision)
        return packed_layout(subgroups, self.packed_inputs, self.trunk)

    def hold_trunk(self, openings: Sequence[ModelInput]) -> None:
        """Compute openings for the passes that follow, in place of any before. With none, passes stand alone again."""
        if self.trunk:
            self.trunk.release()
        self.trunk = trunk = Trunk(openings) if openings else None
        if trunk:
            inputs = self.packed_inputs(trunk.tree.ids, trunk.tree.spans)
            self.hidden_states(**inputs | {"attend": trunk.recording(inputs["attend"])})

    def packed_inputs(self, tokens: list[int], spans: Sequence[Span]) -> dict[str, Any]:
        """The spans as one row, each token at its position in its sequences. Their paths point into `tokens`."""
        ids = [token for span in spans for token in tokens[span.start : span.start + span.length]]
        positions = [place for span in spans for place in islice(count(span.context_length), span.length)]
        image_tokens = [token for token in ids if isinstance(token, ImageToken)] if self.vision else []
        known_ids = vocabulary_ids(ids) if image_tokens else ids
        input_ids, position_ids = torch.tensor([[known_ids], [positions]], device=self.device)
        if self.vision and self.vision.has_grid_positions:
            on_the_grid = self.vision.grid_positions(self.model, tokens, spans)
            position_ids = torch.tensor(on_the_grid, device=self.device).T[:, None]
        if self.vision and self.vision.looks_ahead and image_tokens:  # which the flash kernel cannot
            own = [tokens[span.start : span.start + span.length] for span in spans]
            attend: Attend = PackedAttention(spans, self.device, [n for each in own for n in tokens_ahead(each)])
        else:
            attend = self.attention(spans)
        if self.delta_nets:
            attend = partial(by_kind, attend, self.recurrence(spans))
        inputs = {"input_ids": input_ids, "position_ids": position_ids, "attend": attend}
        return inputs | ({"image_tokens": image_tokens} if image_tokens else {})

    def position_shift(self, ids: Sequence[int]) -> int:
        """How far the position of the next token lies behind the number of these."""
        return self.vision.shift(self.model, ids) if self.vision else 0

    def attention(self, spans: Sequence[Span]) -> Attend:
        """Attention over a packed row, by the fastest kernel that is on."""
        if Kernel.FLASH_ATTENTION in self.kernels:
            return FlashAttention(spans, self.device, self.kernels)
        return PackedAttention(spans, self.device)

    def recurrence(self, spans: Sequence[Span]) -> TreeRecurrence:
        """What the gated delta nets do in its place."""
        return TreeRecurrence(spans, self.delta_nets[0].conv_kernel_size - 1, self.device)

    def forward(
        self,
        subgroups: Sequence[Subgroup],
        temperature: float,
        with_entropy: bool = False,
        layout: Layout | None = None,
    ) -> Any:
        """log pi(y_it) of the sampled tokens, as [responses, most sampled tokens], with 0 past a response's last.

        `with_entropy` makes it a pair, whose second has the entropy of each token's distribution in the same shape.
        """
        layout = layout or self.layout(subgroups)
        responses = responses_in(subgroups)
        sampled_ids = [token for response in responses for token in response.sampled_ids]
        # Responses that open alike have tokens in common, which go through the head once.
        distinct: dict[tuple[int, int], int] = {}
        places = [distinct.setdefault(pair, len(distinct)) for pair in zip(layout.predictors, sampled_ids, strict=True)]
        predictors, targets = torch.tensor(list(zip(*distinct, strict=True)), device=self.device)
        if self.fast_paths.chunked_head:
            hidden = self.hidden_states(**layout.inputs).index_select(0, predictors)
            factor = self.rounded(self.head.weight, self.compute_dtype)
            head = ChunkedHead(factor, self.transform.at(temperature), self.kernels, self.kept_logits)
            logprobs = head.logprobs(hidden, targets, self.head)
            with self.autocast():
                entropies = head.entropies(hidden, self.head) if with_entropy else None
        else:
            distributions = self._own_distributions(layout.inputs, predictors, temperature)
            logprobs = distributions.gather(1, targets[:, None]).squeeze(1)
            entropies = entropy(distributions) if with_entropy else None
        if self.vision and self.vision.is_trained:  # FSDP's ranks must have gradients for the same weights
            logprobs = logprobs + 0 * sum(
                weight.sum() for weight in nn.ModuleList(encoder_modules(self.model)).parameters()
            )
        mask = response_mask(responses, self.device)
        index = torch.tensor(places, device=self.device)
        zeros = logprobs.new_zeros(mask.shape)
        logprobs = zeros.masked_scatter(mask, logprobs.index_select(0, index))
        return (
            logprobs if entropies is None else (logprobs, zeros.masked_scatter(mask, entropies.index_select(0, index)))
        )

    def distributions(self, subgroups: Sequence[Subgroup], temperature: float) -> Tensor:
        """The log-probs of the whole vocabulary in the place of each sampled token, as [tokens, vocabulary]."""
        layout = self.layout(subgroups)
        predictors = torch.tensor(layout.predictors, device=self.device)
        if not self.fast_paths.chunked_head:
            return self._own_distributions(layout.inputs, predictors, temperature)
        hidden = self.hidden_states(**layout.inputs).index_select(0, predictors)
        return (self.logits(hidden).float() / temperature).log_softmax(-1)

    def _own_distributions(self, inputs: dict[str, Any], predictors: Tensor, temperature: float) -> Tensor:
        with self.autocast():
            logits = self.model(**self._with_features(inputs), use_cache=False).logits
        logits = logits.flatten(0, 1).index_select(0, predictors).float()
        return self.transform.ban_(logits / temperature).log_softmax(-1)

    def _with_features(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Only now, in the forward pass, has a sharded encoder its weights."""
        if not (self.vision and "image_tokens" in inputs):
            return inputs
        inputs = dict(inputs)
        encoded = self.vision.encoder_outputs(self.model, inputs.pop("image_tokens"), self.compute_dtype)
        return inputs | {"mm_encoder_outputs": encoded}
