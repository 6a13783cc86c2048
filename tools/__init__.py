"""Tools for working on the repository. They are not installed."""
