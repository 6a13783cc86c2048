"""The background upload process, which keeps hashing and outages from delaying a training step."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

from kiln.jobs.sync.push import Pusher, Taken, cause_of
from kiln.observe.forwarding.follow import say
from kiln.rundir.folder import RunFolder
from kiln.settings.address import Address
from kiln.storage.bucket import Bucket
from kiln.utils.signals import STOP_SIGNALS

_POLL_SECONDS, _LONGEST_PAUSE = 0.5, 30


def upload(folder: str, address: str) -> None:
    """A line on standard input means that the run is over. Exits when the command does, however that happens."""
    for number in STOP_SIGNALS:  # a scheduler signals every process, and the last checkpoint is yet to come
        signal.signal(number, signal.SIG_IGN)
    is_over = threading.Event()
    threading.Thread(target=_listen, args=(is_over,), daemon=True).start()
    pusher = Pusher(RunFolder(Path(folder)), Bucket(Address(address)), lambda count: say(sent=count))
    pause = _POLL_SECONDS
    while True:
        is_last = is_over.is_set()
        try:
            position = pusher.push()
        except Exception as error:
            cause = cause_of(error, address)
            say(failure=cause, is_last=is_last, fix=error.fix if isinstance(error, Taken) else None)
            pause = min(2 * pause, _LONGEST_PAUSE)
        else:
            ahead = pusher.ahead and pusher.ahead.name
            say(step=position and position.step, ahead=ahead, untidy=pusher.untidy, is_last=is_last)
            pause = _POLL_SECONDS
        if is_last:
            time.sleep(pause)
        else:
            is_over.wait(pause)


def _listen(is_over: threading.Event) -> None:
    while os.read(sys.stdin.fileno(), 1):
        is_over.set()
    os._exit(0)
