"""Evaluation of a model on a dataset: the loop, the metrics, and which of them selects the weights."""
