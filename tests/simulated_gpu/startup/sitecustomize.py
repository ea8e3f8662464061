"""Python runs this at start-up when `scripts/simulate-gpu` has put its folder on the path."""

import os

import simulated_gpu

if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
    simulated_gpu.start_with_torch()
