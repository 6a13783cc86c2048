"""Generates the reference in docs/reference/ from the code. `python -m tools.reference` rewrites the pages.

A page's prose is written by hand. Each module here returns the blocks that go between one page's markers.
"""
