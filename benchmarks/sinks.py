"""Measures the overhead of Prometheus, TensorBoard and W&B together, on ResNet-18: `python -m benchmarks.sinks`.

Run it on an idle machine. Two runs usually differ by more than 1%, so the time spent in the sinks is also measured.
"""

import argparse
import json
import socket
import statistics
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks.processes import run
from benchmarks.speed.inputs import write_photos
from kiln.observe.events import Event, Stepped, Stream
from kiln.observe.terminal import Terminal
from kiln.settings import Settings
from kiln.trainer.session import run_training

_WARM_STEPS, _BATCH_SIZE = 10, 32
_SECONDS_BETWEEN_SCRAPES = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=25, help="timed steps in each run")
    parser.add_argument("--repeats", type=int, default=3, help="runs with sinks, and without")
    parser.add_argument("--one", choices=["on", "off"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(_train(options.one == "on", options.steps)))
        return
    runs: dict[str, list[dict[str, float]]] = {"off": [], "on": []}
    with tempfile.TemporaryDirectory() as folder:
        write_photos(Path(folder), {"train": (_WARM_STEPS + options.steps) * _BATCH_SIZE, "val": 32}, None)
        for sinks in list(runs) * options.repeats:
            command = [sys.executable, "-m", "benchmarks.sinks", "--one", sinks, "--steps", options.steps]
            runs[sinks].append(json.loads(run(command, cwd=Path(folder), WANDB_MODE="offline").output))
            print(sinks, runs[sinks][-1], flush=True)
    on, off = (
        {key: statistics.median(each[key] for each in runs[name]) for key in runs[name][0]} for name in ("on", "off")
    )
    print(f"throughput with all sinks: {on['samples_per_second'] / off['samples_per_second']:.3f}× that without")
    print(
        f"time in sinks: {on['share']:.2%} of step time; in the loop, {on['loop_seconds_a_step'] * 1e3:.2f} ms per step"
    )


class _Meter:
    """Adds up the time of the loop's calls to sinks, the time of scrapes, and the CPU time of child processes."""

    def __init__(self) -> None:
        self.readings: list[tuple[float, float, float]] = []
        self.steps: tuple[int, ...] = ()
        self._in_loop = self._in_scrapes = 0.0
        self._depth = 0

    def emit(self, emit: Callable[[Stream, Event], None], stream: Stream, event: Event) -> None:
        began, self._depth = time.perf_counter(), self._depth + 1
        emit(stream, event)
        self._depth -= 1
        self._in_loop += 0 if self._depth else time.perf_counter() - began
        if isinstance(event, Stepped) and event.step in self.steps:
            children = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))
            self.readings.append((time.perf_counter(), self._in_loop, self._in_scrapes + children))

    def scrape(self, port: int) -> None:
        while True:
            time.sleep(_SECONDS_BETWEEN_SCRAPES)
            began = time.perf_counter()
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
                reply.read()
            self._in_scrapes += time.perf_counter() - began


def _train(with_sinks: bool, steps: int) -> dict[str, float]:
    meter, emit = _Meter(), Stream.emit
    meter.steps = (_WARM_STEPS, _WARM_STEPS + steps)
    Stream.emit = lambda stream, event: meter.emit(emit, stream, event)  # type: ignore[assignment]
    settings = Settings(
        data=Path("train"), val=Path("val"), pretrained=False, epochs=1, batch_size=_BATCH_SIZE, fresh=True
    )
    if with_sinks:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        settings = replace(settings, metrics_port=port, tensorboard=True, wandb="benchmark")
        threading.Thread(target=meter.scrape, args=(port,), daemon=True).start()
    run_training(settings, [Terminal(sys.stderr, sys.stderr)])
    seconds, in_loop, beside = (last - first for first, last in zip(*meter.readings, strict=True))
    return {
        "samples_per_second": steps * _BATCH_SIZE / seconds,
        "share": (in_loop + beside) / seconds,
        "loop_seconds_a_step": in_loop / steps,
    }


if __name__ == "__main__":
    main()
