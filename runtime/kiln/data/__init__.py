"""Data sets as indexes, the order in which they are read, and the loader."""
