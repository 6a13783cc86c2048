"""Building images from Dockerfiles and downloads, and pushing them to a registry."""
