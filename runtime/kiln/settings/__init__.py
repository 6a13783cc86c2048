"""What the user asks of a run: declared once, and read from flags, `KILN_*` variables and a file."""

from kiln.settings.declaration import Settings, flag_of
from kiln.settings.resolve import resolve_settings

__all__ = ["Settings", "flag_of", "resolve_settings"]
