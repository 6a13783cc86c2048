"""Names the cause of a command's failure, from its exit status and its last output."""

import re
import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_ON_THE_GPU = re.compile(r"CUDA (error: )?out of memory|CU[A-Z]+_STATUS_ALLOC(ATION)?_FAILED|cuda\.OutOfMemoryError")
_ON_THE_HOST = re.compile(r"can't allocate memory|\bMemoryError\b|Cannot allocate memory|std::bad_alloc")
_KILLED = re.compile(r"\bKilled\b|SIGKILL")
_EXCEPTION = re.compile(r"(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception|Interrupt)\b.*)")
_OF_A_LAUNCHER = ("ChildFailedError", "CalledProcessError")
_LAST_LINES = 100


@dataclass(frozen=True)
class Failure:
    cause: str
    fix: str = ""
    is_out_of_memory: bool = False


def oom_kills() -> int:
    """How many processes the kernel has killed for lack of memory."""
    with suppress(OSError):
        return sum(map(int, re.findall(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)))
    return 0


def failure_of(name: str, status: int, output: str, *, has_oom_kill: bool) -> Failure:
    lines = [line.strip() for line in output.splitlines() if line.strip()][-_LAST_LINES:]
    lines = lines[:-1] if lines[1:] and lines[-1].startswith("fix: ") else lines  # of a `train` within it
    errors = [found[1] for line in lines if (found := _EXCEPTION.match(line))]
    # A launcher's own error follows that of the rank.
    last = next(
        (each for each in errors[::-1] if not any(word in each for word in _OF_A_LAUNCHER)), "".join(lines[-1:])
    )
    if _ON_THE_GPU.search(last):
        fix = "lower the batch size per GPU and raise gradient accumulation, or use gradient checkpointing or LoRA."
        return Failure(f"{name} ran out of GPU memory: {last[:300]}", fix, is_out_of_memory=True)
    is_killed = status == 128 + signal.SIGKILL or any(map(_KILLED.search, lines))
    if _ON_THE_HOST.search(last) or (has_oom_kill and is_killed):
        fix = "use fewer data loader workers, a smaller batch size or a streamed dataset, or a machine with more RAM."
        return Failure(f"{name} ran out of memory (RAM).", fix, is_out_of_memory=True)
    if status - 128 in set(signal.Signals):
        return Failure(f"{name} was killed by {signal.Signals(status - 128).name}.")
    return Failure(f"{name} exited with status {status}" + (f": {last[:300]}" if last else "."))
