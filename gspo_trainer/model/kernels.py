"""Which GPU kernels are in use. Each has a fallback, which takes over if the kernel ever fails."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from types import ModuleType
from typing import Any, TypeVar

from gspo_trainer.errors import summary
from gspo_trainer.runtime.out_of_memory import is_out_of_memory

T = TypeVar("T")


class Kernel(Enum):
    """The GPU kernels, each with the name that messages give it."""

    WIDE_HEAD = "the head's fp32-output product"
    WIDE_SCORES = "attention's fp32-output product"
    WIDE_GRADIENT = "the weight gradient's fp32-output product"
    FLASH_ATTENTION = "flash attention"
    PAGED_ATTENTION = "paged attention"
    GROUPED_PRODUCT = "the experts' grouped product"
    TRITON_PRODUCT = "the experts' Triton product"
    TRITON_GATE = "the MLP's Triton gate"
    TRITON_ROTATION = "the Triton rotation"
    TRITON_SOFTMAX = "the head's Triton softmax"
    CUDA_GRAPHS = "the CUDA graph"


@dataclass
class Kernels:
    """A policy, its modules and its snapshot share one, so a kernel that fails in one is off in all."""

    enabled: set[Kernel] = field(default_factory=set)
    on_failure: Callable[[str], None] = lambda reason: None

    def __contains__(self, kernel: Kernel) -> bool:
        return kernel in self.enabled

    def __deepcopy__(self, memo: dict[int, Any]) -> "Kernels":
        return self

    def run(self, kernel: Kernel, fast: Callable[[], T], plain: Callable[[], T]) -> T:
        """`fast()` while the kernel is on, else `plain()`. The start-up trial cannot try every shape."""
        if kernel in self.enabled:
            try:
                return fast()
            except Exception as failure:  # a model, a GPU or a version of torch can refuse in any way at all
                # A graph needs memory of its own. Every other kernel needs less than its fallback.
                if is_out_of_memory(failure) and kernel is not Kernel.CUDA_GRAPHS:
                    raise
                self.enabled.discard(kernel)
                self.on_failure(f"{kernel.value} does not run here ({summary(failure)})")
        return plain()


def with_triton() -> ModuleType:
    """The kernels that need Triton. Call this inside `Kernels.run`, which falls back where that is not installed."""
    from gspo_trainer.model import triton_kernels

    return triton_kernels
