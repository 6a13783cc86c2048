"""The start check. One check per file; each returns a finding with its cause and its fix. Imports no torch."""

from kiln.system.checks.start import require_usable_machine, warn_about_machine

__all__ = ["require_usable_machine", "warn_about_machine"]
