"""Runs a finished model on new pictures or texts."""
