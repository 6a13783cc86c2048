"""The version of the runtime. A bare checkout has no package metadata to read it from."""

__version__ = "0.1.0"
