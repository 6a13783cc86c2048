"""Serves a run's figures to Prometheus. The machine is read when it is scraped, not in the step."""

import os
import time
from collections import deque
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from kiln.observe.events import Checkpointed, Event, Measured, Started, Stepped, Validated
from kiln.system.machine.gpu_monitor import GpuMonitor
from kiln.system.machine.usage import GpuUsage, Usage, read_usage

_OF_A_CARD = {
    "utilization": ("utilization_ratio", "The share of the time in which the card worked."),
    "used_bytes": ("memory_used_bytes", "The card's memory that any process holds."),
    "total_bytes": ("memory_limit_bytes", "The card's memory."),
    "temperature_celsius": ("temperature_celsius", "The card's temperature."),
    "power_watts": ("power_watts", "The power that the card draws."),
}
_OF_THE_CONTAINER = {
    "cpu_seconds": ("cpu_seconds_total", "CPU time used."),
    "cpus": ("cpu_limit_cores", "The CPUs that may be used."),
    "memory_bytes": ("memory_used_bytes", "Memory in use, without the cache of files."),
    "memory_limit_bytes": ("memory_limit_bytes", "The memory that may be used."),
    "shm_bytes": ("shared_memory_used_bytes", "In use in /dev/shm."),
    "shm_limit_bytes": ("shared_memory_limit_bytes", "The size of /dev/shm."),
    "received_bytes": ("network_receive_bytes_total", "Received, loopback aside."),
    "sent_bytes": ("network_transmit_bytes_total", "Sent, loopback aside."),
}
_STEPS_OF_THE_THROUGHPUT = 50


class Prometheus(Collector):
    def __init__(self, gauges: GpuMonitor, *, run: str, address: str, port: int) -> None:
        """Raises OSError if it cannot listen there."""
        self._gauges, self._run = gauges, run
        self._started: Started | None = None
        self._measured: Measured | None = None
        self._recent: deque[Stepped] = deque(maxlen=_STEPS_OF_THE_THROUGHPUT)
        self._scores: dict[str, float] = {}
        self._samples, self._waited = 0, 0.0
        self._saved_at = self._progressed_at = time.time()
        registry = CollectorRegistry()
        registry.register(self)
        self._server, _ = start_http_server(port, address, registry)
        # A loader's worker that outlives a killed run must not hold the port.
        os.register_at_fork(after_in_child=self._server.socket.close)

    def handle(self, event: Event) -> None:
        match event:
            case Stepped():
                self._recent.append(event)
                self._samples += event.samples
                self._waited += event.data_wait_seconds
                self._progressed_at = event.time
            case Validated():
                self._scores, self._progressed_at = event.metrics, event.time
            case Checkpointed():
                self._saved_at = event.time
            case Measured():
                self._measured = event
            case Started():
                self._started = event

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> Iterator[Metric]:
        yield from _of_cards(self._gauges.latest())
        yield from _of_container(read_usage())
        yield from self._of_training()
        scores = GaugeMetricFamily("kiln_validation_score", "Of the last validation.", labels=["metric"])
        for name, value in self._scores.items():
            scores.add_metric([name], value)
        yield scores
        yield _metric(
            "checkpoint_age_seconds", "Since the last checkpoint, or the start.", time.time() - self._saved_at
        )
        if (measured := self._measured) and measured.allocated_bytes and measured.reserved_bytes:
            yield _metric("torch_allocated_bytes", "The most that tensors took on the card.", measured.allocated_bytes)
            yield _metric("torch_reserved_bytes", "What torch holds of the card.", measured.reserved_bytes)

    def _of_training(self) -> Iterator[Metric]:
        yield _metric("train_samples_total", "Samples trained on since the start, by all ranks.", self._samples)
        yield _metric("train_data_wait_seconds_total", "Time in which the loop had no batch.", self._waited)
        yield _metric("train_progress_timestamp_seconds", "When a step or validation last ended.", self._progressed_at)
        if started := self._started:
            yield InfoMetricFamily("kiln_run", "What is trained.", {"run": self._run, "model": started.model})
            yield _metric("train_planned_steps", "The steps of the whole run.", started.steps)
        if recent := list(self._recent):
            yield _metric("train_step", "The last step.", recent[-1].step)
            yield _metric("train_loss", "The last step's loss.", recent[-1].loss)
            yield _metric("train_learning_rate", "The last step's learning rate.", recent[-1].lr)
            # Up to now, so that it falls when the steps stop coming.
            speed = sum(step.samples for step in recent[1:]) / max(time.time() - recent[0].time, 1e-6)
            yield _metric("train_samples_per_second", "Over the last steps.", speed)


def _of_cards(cards: tuple[GpuUsage, ...]) -> Iterator[Metric]:
    for field, (name, description) in _OF_A_CARD.items():
        family = GaugeMetricFamily(f"kiln_gpu_{name}", description, labels=["gpu", "name", "uuid"])
        for card in cards:
            if (value := getattr(card, field)) is not None:
                family.add_metric([str(card.index), card.name, card.uuid], value)
        yield family


def _of_container(usage: Usage) -> Iterator[Metric]:
    for field, (name, description) in _OF_THE_CONTAINER.items():
        yield _metric(f"container_{name}", description, getattr(usage, field))


def _metric(name: str, description: str, value: float) -> Metric:
    family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return family(f"kiln_{name}", description, value=value)
