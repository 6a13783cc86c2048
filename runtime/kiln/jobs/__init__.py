"""Runs and studies as jobs: their true state, and what can be done to them. Imports no torch."""
