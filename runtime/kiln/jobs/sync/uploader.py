"""The background upload process, which keeps hashing and outages from delaying a training step."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kiln.jobs.sync.folder.push import FolderPusher
from kiln.jobs.sync.folder.state import FolderState
from kiln.jobs.sync.push import Pusher, Taken, cause_of
from kiln.observe.forwarding.follow import say
from kiln.rundir.folder import RunFolder
from kiln.settings.address import Address
from kiln.storage.bucket import Bucket
from kiln.system.checks.finding import size
from kiln.utils.signals import STOP_SIGNALS

_POLL_SECONDS, _LONGEST_PAUSE = 0.5, 30
_SHARE_OF_A_CPU = 0.005


def upload(folder: str, address: str) -> None:
    """A line on standard input means that the run is over. Exits when the command does, however that happens."""
    for number in STOP_SIGNALS:  # a scheduler signals every process, and the last checkpoint is yet to come
        signal.signal(number, signal.SIG_IGN)
    is_over = threading.Event()
    threading.Thread(target=_listen, args=(is_over,), daemon=True).start()
    push = pusher_for(RunFolder(Path(folder)), Bucket(Address(address)), lambda count: say(sent=count))
    pause = _POLL_SECONDS
    while True:
        is_last, cpu_before = is_over.is_set(), time.thread_time()
        try:
            news = push(is_last)
        except Exception as error:
            cause = cause_of(error, address)
            say(failure=cause, is_last=is_last, fix=error.fix if isinstance(error, Taken) else None)
            pause = min(2 * pause, _LONGEST_PAUSE)
        else:
            say(**news, is_last=is_last)
            # Looking through a folder of very many files must not take a CPU from the training.
            idle = 0 if news.get("has_uploaded", True) else (time.thread_time() - cpu_before) / _SHARE_OF_A_CPU
            pause = min(max(_POLL_SECONDS, idle), _LONGEST_PAUSE)
        if is_last:
            time.sleep(pause)
        else:
            is_over.wait(pause)


def pusher_for(
    folder: RunFolder, bucket: Bucket, on_bytes: Callable[[int], None] = lambda count: None
) -> Callable[[bool], dict[str, Any]]:
    """The function takes whether the run is over. In what it returns, `has` says what the bucket now has."""
    run, files = Pusher(folder, bucket, on_bytes), FolderPusher(folder, bucket, on_bytes)

    def push(is_last: bool) -> dict[str, Any]:
        # Read again, since a command may have cleared its folder just as this process started.
        files.state = files.state or FolderState.of(folder, bucket.address)
        return _push_folder(files, is_last) if files.state else _push_run(run)

    return push


def _push_run(pusher: Pusher) -> dict[str, Any]:
    position = pusher.push()
    has = f"step {position.step:,}" if position and position.step else None
    return {"has": has, "ahead": pusher.ahead and pusher.ahead.name, "untidy": pusher.untidy}


def _push_folder(pusher: FolderPusher, is_last: bool) -> dict[str, Any]:
    before, state = pusher.state, pusher.push(is_last=is_last)
    has = state and f"{len(state.files):,} files, {size(sum(entry.bytes for entry in state.files.values()))}"
    if state and state.unfinished:
        has = f"{has}; and apart from them {len(state.unfinished):,} that may be half-written"
    return {"has": has, "untidy": pusher.untidy, "left_out": pusher.left_out, "has_uploaded": state is not before}


def _listen(is_over: threading.Event) -> None:
    while os.read(sys.stdin.fileno(), 1):
        is_over.set()
    os._exit(0)
