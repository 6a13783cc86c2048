"""Checks for the optional packages that a model needs."""

from importlib.util import find_spec

from kiln.errors import InputError


def require_packages(extra: str, *names: str) -> None:
    """`extra` is the one of torchkiln-runtime that installs them."""
    if lacking := next((name for name in names if not find_spec(name)), None):
        raise InputError(f"this needs {lacking}, which is not installed.", f"pip install 'torchkiln-runtime[{extra}]'.")
