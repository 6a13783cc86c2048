"""The builder: a CUDA × PyTorch matrix in, reproducible images out."""

__version__ = "0.1.0"
