"""Training: set-up, calibration, the loop, the step, evaluation and the distributed strategies.

`session.py` is the entry point. It calls `fit.py`, which runs a `Trainer`; `trainer.py` has the loop, and `engine.py`
one step of it. This file imports nothing, so that `train` can check its input before torch is imported.
"""
