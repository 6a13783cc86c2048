"""Checkpoints as safetensors and JSON: taking snapshots, writing them and restoring them."""
