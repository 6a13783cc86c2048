"""Runs a user's script or program as a run, with a log, events, restarts and a summary. Imports no torch."""
