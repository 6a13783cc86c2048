"""Installs the emulator's Python half in every process of the machine, as soon as that has imported torch."""

import os
import sys

_WITH_CUDA_KERNELS = "torch", "torchvision", "bitsandbytes"


class _AfterImport:
    def find_spec(self, name, path=None, target=None):
        if name not in _WITH_CUDA_KERNELS:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_install(module):
                execute(module)
                from cuda_emulator import operators

                operators.install(name)

            spec.loader.exec_module = execute_and_install
        return spec


# A child that was given other variables is off the machine, even if it inherits this folder on its path.
if "CUDA_EMU_KERNELS" in os.environ:
    sys.meta_path.insert(0, _AfterImport())
    if os.environ["CUDA_EMU_COUNTING"] == "1":
        import time

        from cuda_emulator import modelled_seconds

        time.perf_counter = modelled_seconds
