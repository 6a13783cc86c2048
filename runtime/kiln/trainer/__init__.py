"""The training loop, the step, evaluation and the distributed strategies. `fit.py` is the entry point."""
