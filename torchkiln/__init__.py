"""The builder: a CUDA × PyTorch matrix in, reproducible images out."""
