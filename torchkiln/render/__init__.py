"""Rendering the matrix into Dockerfiles and run settings."""
