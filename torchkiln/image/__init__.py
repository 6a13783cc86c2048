"""Dockerfiles and downloads → images, and images → a registry."""
