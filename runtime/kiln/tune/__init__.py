"""Hyperparameter search with Optuna. Each trial is a run of `train`, so nothing here imports torch."""
