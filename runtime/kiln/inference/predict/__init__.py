"""Runs a finished model on new images or texts."""
