"""The matrix: cells (each one PyTorch and CUDA combination), flavors, mirrors and run settings."""
