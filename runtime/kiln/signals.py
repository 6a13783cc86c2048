"""The signals that ask a run to save and stop, and how a death by one is told."""

import signal

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


def shell_status(returncode: int) -> int:
    """Python gives -n for a death by signal n, and a shell 128 + n."""
    return 128 - returncode if returncode < 0 else returncode
