"""The Triton kernels' source, as far as it can be tried with no GPU. tests/gpu has their use."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from gspo_trainer.model.kernels import with_triton

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.slow


def test_in_the_interpreter_each_kernel_matches_its_fallback_its_twin_and_its_counted_cost():
    script = Path(__file__).with_name("triton_checks.py")
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """Launches only compile, for an H100, and add the result to this list."""
    results, run = [], triton.JITFunction.run
    h100 = SimpleNamespace(
        get_current_device=lambda: "h100",
        get_current_stream=lambda device: None,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", h100)
    monkeypatch.setattr(
        triton.JITFunction, "run", lambda *args, **options: results.append(run(*args, **options | {"warmup": True}))
    )
    return results


def test_each_kernel_compiles_for_an_h100_with_wide_loads_and_products_on_tensor_cores(compiled):
    kernels, ends = with_triton(), torch.tensor([100, 256])
    rows, weight = torch.empty(256, 128, dtype=torch.bfloat16), torch.empty(2, 128, 128, dtype=torch.bfloat16)
    kernels.grouped_product(rows[:16], weight.mT, ends)
    kernels.grouped_product(rows, weight, ends)
    kernels.grouped_outer(rows, rows, ends)
    kernels.gated(rows, rows)
    kernels.gated(rows, rows, rows)
    kernels.turned(rows.view(1, 8, 32, 128).transpose(1, 2), torch.empty(1, 1, 8, 2, 2, 64), rows.dtype)
    kernels.softmax_at(rows.float(), torch.zeros(256, dtype=torch.long), 1.5, 1.0, rows)
    assert [".bf16.bf16" in each.asm["ptx"] for each in compiled] == [True] * 3 + [False] * 4
    for each in compiled:
        assert "ld.global.v4" in each.asm["ptx"] or "cp.async.cg" in each.asm["ptx"], each.name
        assert each.metadata.shared <= 99 * 1024  # what the smallest GPUs since Ampere have
