"""Datasets: discovery, indexing, train/validation splits, sampling and loading."""
