"""Matrix → Dockerfiles and run settings."""
