"""Wrappers of the external programs that the builder runs, and the download store."""
