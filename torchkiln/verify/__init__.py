"""Checking a built image against its locks, and against a second build."""
