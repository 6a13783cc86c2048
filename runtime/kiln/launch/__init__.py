"""From a platform's variables to torchrun, and its supervision. Only `torchrun.py` imports torch."""
