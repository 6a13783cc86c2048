"""Samplers, batches and the data loader."""
