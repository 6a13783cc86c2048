"""Streams data as rows: delimited text, JSON, Parquet, Excel and plain text. Imports no torch."""

from kiln.data.tables.layout import Layout, Row
from kiln.data.tables.table import SUFFIXES, Table, open_table

__all__ = ["SUFFIXES", "Layout", "Row", "Table", "open_table"]
