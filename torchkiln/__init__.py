"""The builder: turns a matrix of cells (each one PyTorch and CUDA combination) into reproducible images."""

__version__ = "0.1.0"
