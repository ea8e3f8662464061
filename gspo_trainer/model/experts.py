"""Runs fused experts in the compute type. Autocast does not reach transformers' own products for them."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gspo_trainer.model.grouped import Assignment
from gspo_trainer.model.kernels import Kernels
from gspo_trainer.model.linear import in_compute_type
from gspo_trainer.model.rounding import dithered_with_gradient


def fused_experts(model: nn.Module) -> list[Any]:
    """The modules that hold their experts in transformers' common form: one tensor for each projection."""
    return [module for module in model.modules() if {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys()]


@dataclass
class ExpertsForward:
    """Takes over the forward of a model's fused experts. Unless `grouped`, it only rounds their weights."""

    kernels: Kernels
    grouped: bool = False

    def adopt(self, model: nn.Module) -> None:
        """Route the calls of the model's fused experts through this object."""
        for experts in fused_experts(model):
            experts.forward = partial(self, experts)

    def __call__(self, experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        hidden = in_compute_type(hidden_states)
        with torch.autocast(hidden.device.type, enabled=False):
            if self.grouped:
                out = _grouped_forward(experts, hidden, top_k_index, top_k_weights, self.kernels)
            else:
                out = type(experts).forward(_Rounded(experts, hidden.dtype), hidden, top_k_index, top_k_weights)
        return out.to(hidden_states.dtype)


def _grouped_forward(experts: Any, hidden: Tensor, choices: Tensor, weights: Tensor, kernels: Kernels) -> Tensor:
    assignment = Assignment(choices, len(experts.down_proj), kernels)

    def project(rows: Tensor, name: str) -> Tensor:
        out = assignment.project(rows, getattr(experts, name), transpose=not experts.is_transposed)
        if experts.has_bias:
            return out + getattr(experts, f"{name}_bias").index_select(0, assignment.expert).to(out.dtype)
        return out

    rows = hidden.repeat_interleave(choices.shape[1], dim=0).index_select(0, assignment.order)
    if experts.has_gate:
        inner = experts._apply_gate(project(rows, "gate_up_proj"))
    else:
        inner = experts.act_fn(project(rows, "up_proj"))
    by_expert = project(inner, "down_proj")
    by_token = torch.empty_like(by_expert).index_copy_(0, assignment.order, by_expert).unflatten(0, choices.shape)
    return (by_token * weights[:, :, None]).sum(1, dtype=torch.float32)


class _Rounded:
    """A module as it would be with its weights in `dtype`."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self._module, self._dtype = module, dtype

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            return value
        return dithered_with_gradient(value, self._dtype) if value.ndim == 3 else value.to(self._dtype)
