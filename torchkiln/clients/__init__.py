"""The outside programs that the builder drives, and the store that they fill."""
