"""Diagnoses problems during training. Each diagnosis is a function of measurements, and does no I/O."""
