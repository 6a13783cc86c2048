"""Running steps on the daemon, side by side where they do not need each other."""

import contextlib
import os
import re
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import docker

from torchkiln import progress
from torchkiln.clients import daemon
from torchkiln.clients.store import Store
from torchkiln.errors import BuilderError, raise_if_disk_full
from torchkiln.image import context
from torchkiln.image.step import Step

# A step is mostly the daemon copying and hashing; past a few at once, the disk is the limit.
_WORKERS = min(4, (os.cpu_count() or 1) + 1)


def remove(image: str) -> None:
    """Remove an image, or only its tag, unless something still uses it."""
    with contextlib.suppress(docker.errors.APIError):
        daemon.connect().remove_image(image)


def run_steps(steps: Sequence[Step], store: Store) -> None:
    """Build `steps`, which come in an order that works. Only the kept ones and the last stay tagged."""
    waiting, built = list(steps), set[Step]()
    running: dict[Future[None], Step] = {}
    cancelled = threading.Event()
    with ThreadPoolExecutor(_WORKERS) as pool:
        try:
            while waiting or running:
                ready = [step for step in waiting if all(need in built or need not in steps for need in step.needs)]
                for step in ready[: _WORKERS - len(running)]:
                    waiting.remove(step)
                    running[pool.submit(_build, step, store, cancelled)] = step
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    future.result()
                    step = running.pop(future)
                    built.add(step)
                    for need in step.needs:
                        if not need.keep and not any(need in other.needs for other in (*waiting, *running.values())):
                            remove(need.tag)
        finally:
            cancelled.set()


def _build(step: Step, store: Store, cancelled: threading.Event) -> None:
    previous = daemon.inspect(step.tag)
    log: deque[str] = deque(maxlen=200)
    unfinished = None
    with store.scratch() as scratch:
        files = context.gather(step, store, scratch)
        with progress.task(f"build {step.name}"):
            events = daemon.connect().build(
                fileobj=(chunk for chunk in context.stream(files) if chunk),
                custom_context=True,
                tag=step.tag,
                buildargs=step.arguments,
                network_mode="none",
                nocache=True,
                forcerm=True,
                rm=True,
                use_config_proxy=False,
                decode=True,
            )
            try:
                for event in events:
                    text = event.get("stream", "")
                    if made := re.fullmatch(r" ---> ([0-9a-f]{12})\n", text):
                        # What FROM prints is not ours to remove.
                        unfinished = made[1] if not _is_from(log) else unfinished
                    log.extend(line for line in re.sub(r"\x1b\[\d+m", "", text).splitlines() if line.strip())
                    if "error" in event or cancelled.is_set():
                        raise _failure(step, [*log, event.get("error", "")])
                unfinished = None
            finally:
                events.close()
                if unfinished:
                    remove(unfinished)
    if previous and not daemon.connect().inspect_image(previous["Id"])["RepoTags"]:
        remove(previous["Id"])


def _is_from(log: deque[str]) -> bool:
    return bool(log and re.match(r"Step \S+ : FROM ", log[-1]))


def _failure(step: Step, log: list[str]) -> BuilderError:
    raise_if_disk_full("\n".join(log), f"Docker built {step.name}")
    tail = "\n".join(f"  {line}" for line in log[-15:] if not line.startswith((" --->", "Removing inter")))
    return BuilderError(
        f"the build of {step.name} failed:\n{tail}",
        "mend the cause above and build again; finished layers are kept.",
    )
