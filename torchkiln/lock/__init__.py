"""Resolving the matrix into lock files."""
