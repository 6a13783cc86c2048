"""Matrix → lock files."""
