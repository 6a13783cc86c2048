"""Checkpoints as safetensors and JSON: taking them, writing them, and putting them back."""
