"""The released import path of `kiln.system.checks`."""

from kiln.system.checks import require_usable_machine, warn_about_machine

__all__ = ["require_usable_machine", "warn_about_machine"]
