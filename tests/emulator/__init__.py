"""An emulated CUDA device. docs/concepts/emulator.md says what it proves, and what it cannot.

- `machine.py` builds the native half, and gives the variables that put a process on an emulated machine.
- `native/` is the driver, NVML and NCCL, and the one kernel behind every CUDA operator.
- `startup/` is the Python half, which each process on the machine loads with torch.
- `plugin.py` runs pytest's `gpu` tests there, on a machine with no GPU.
"""
