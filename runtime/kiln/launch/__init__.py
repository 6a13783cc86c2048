"""Multi-GPU and multi-node launching: starts torchrun and supervises it. Only `torchrun.py` imports torch."""
