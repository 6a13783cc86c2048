"""Runs and studies as jobs: state, logs, detaching, syncing, notification and shutdown. Imports no torch."""
