"""A CUDA device that is simulated on the CPU, with real values. docs/scaling.md says what it can and cannot show.

`scripts/simulate-gpu COMMAND` starts it in every Python process of the command that imports torch.
"""

import importlib.util
import sys

from simulated_gpu import shim

gpu = None  # this process's `SimulatedGpu`, once torch has been imported


def start_with_torch():
    """Call this before torch is imported. A process that never imports torch pays nothing."""
    sys.meta_path[:0] = _TorchFinder(), _TritonHider()


class _TritonHider:
    """Only the trainer's Triton kernels have twins. TRL asks transformers whether it may launch its own."""

    def find_spec(self, name, path=None, target=None):
        if name != "transformers.utils.import_utils":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        import_module = spec.loader.exec_module

        def import_and_hide(module):
            import_module(module)
            module.is_triton_available = lambda min_version=None: False

        spec.loader.exec_module = import_and_hide
        return spec


class _TorchFinder:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        import_torch = spec.loader.exec_module

        def import_and_start(module):
            global gpu
            library = shim.load()
            library.register_hooks()
            import_torch(module)
            from simulated_gpu.runtime import start

            gpu = start(library)

        spec.loader.exec_module = import_and_start
        return spec
