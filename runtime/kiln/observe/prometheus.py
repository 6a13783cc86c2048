"""Serves a run's metrics to Prometheus. Resource use is read at each scrape, not in the training step."""

import os
import time
from collections import deque
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from kiln.observe.events import Checkpointed, Event, Measured, Started, Stepped, TrainingBegan, Validated
from kiln.system.usage import GpuMonitor, GpuUsage, Usage, read_usage

TRAINING_METRICS = {
    "kiln_run_info": "Always 1. Its labels name the run folder and the model.",
    "kiln_train_step": "Number of the latest optimizer step.",
    "kiln_train_planned_steps": "Number of steps in the whole run.",
    "kiln_train_loss": "Training loss of the latest step.",
    "kiln_train_learning_rate": "Learning rate of the latest step.",
    "kiln_train_samples_total": "Samples trained on by all ranks since the process started.",
    "kiln_train_samples_per_second": "Throughput over the latest 50 steps. It falls when training stalls.",
    "kiln_train_data_wait_seconds_total": "Time that the training loop has waited for the data loader.",
    "kiln_train_progress_timestamp_seconds": "Unix time at which the latest step or validation finished.",
    "kiln_validation_score": "Each metric of the latest validation.",
    "kiln_checkpoint_age_seconds": "Time since the latest checkpoint, or since the process started.",
    "kiln_torch_allocated_bytes": "Peak GPU memory allocated to tensors.",
    "kiln_torch_reserved_bytes": "GPU memory reserved by PyTorch's caching allocator.",
}
GPU_METRICS = {
    "utilization": ("kiln_gpu_utilization_ratio", "GPU utilization, from 0 to 1."),
    "used_bytes": ("kiln_gpu_memory_used_bytes", "GPU memory in use by all processes."),
    "total_bytes": ("kiln_gpu_memory_limit_bytes", "Total GPU memory."),
    "temperature_celsius": ("kiln_gpu_temperature_celsius", "GPU temperature."),
    "power_watts": ("kiln_gpu_power_watts", "GPU power draw."),
}
"""The name and description for each field of `GpuUsage`."""
CONTAINER_METRICS = {
    "cpu_seconds": ("kiln_container_cpu_seconds_total", "CPU time used."),
    "cpus": ("kiln_container_cpu_limit_cores", "Number of CPUs that may be used."),
    "memory_bytes": ("kiln_container_memory_used_bytes", "Memory in use, excluding the page cache."),
    "memory_limit_bytes": ("kiln_container_memory_limit_bytes", "Memory limit."),
    "shm_bytes": ("kiln_container_shared_memory_used_bytes", "Shared memory in use in /dev/shm."),
    "shm_limit_bytes": ("kiln_container_shared_memory_limit_bytes", "Size of /dev/shm."),
    "received_bytes": ("kiln_container_network_receive_bytes_total", "Bytes received, excluding loopback."),
    "sent_bytes": ("kiln_container_network_transmit_bytes_total", "Bytes sent, excluding loopback."),
}
"""The name and description for each field of `Usage`."""
LABELS = {
    "kiln_run_info": ["run", "model"],
    "kiln_validation_score": ["metric"],
    **{name: ["gpu", "name", "uuid"] for name, _ in GPU_METRICS.values()},
}
_DESCRIPTIONS = TRAINING_METRICS | dict([*GPU_METRICS.values(), *CONTAINER_METRICS.values()])
_THROUGHPUT_STEPS = 50


class Prometheus(Collector):
    def __init__(self, gpu_monitor: GpuMonitor, *, run: str, address: str, port: int) -> None:
        """Raises OSError if it cannot listen on that address and port."""
        self._gpu_monitor, self._run = gpu_monitor, run
        self._started: Started | TrainingBegan | None = None
        self._measured: Measured | None = None
        self._recent: deque[Stepped] = deque(maxlen=_THROUGHPUT_STEPS)
        self._scores: dict[str, float] = {}
        self._samples, self._waited = 0, 0.0
        self._saved_at = self._progressed_at = time.time()
        registry = CollectorRegistry()
        registry.register(self)
        self._server, _ = start_http_server(port, address, registry)
        # A data loader worker that outlives a killed run must not hold the port.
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
            case Started() | TrainingBegan():
                self._started = event

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> Iterator[Metric]:
        yield from _gpu_metrics(self._gpu_monitor.latest())
        yield from _container_metrics(read_usage())
        yield from self._training_metrics()
        scores = _labeled_gauge("kiln_validation_score")
        for name, value in self._scores.items():
            scores.add_metric([name], value)
        yield scores
        if self._knows_steps and not getattr(self._started, "is_watched", False):
            yield _metric("kiln_checkpoint_age_seconds", time.time() - self._saved_at)
        if (measured := self._measured) and measured.allocated_bytes and measured.reserved_bytes:
            yield _metric("kiln_torch_allocated_bytes", measured.allocated_bytes)
            yield _metric("kiln_torch_reserved_bytes", measured.reserved_bytes)

    @property
    def _knows_steps(self) -> bool:
        """A command that reports none would set off the alerts for a stall."""
        return not (isinstance(self._started, Started) and not self._started.steps)

    def _training_metrics(self) -> Iterator[Metric]:
        if self._knows_steps:
            yield _metric("kiln_train_samples_total", self._samples)
            yield _metric("kiln_train_data_wait_seconds_total", self._waited)
            yield _metric("kiln_train_progress_timestamp_seconds", self._progressed_at)
        if started := self._started:
            info = InfoMetricFamily("kiln_run", _DESCRIPTIONS["kiln_run_info"], labels=LABELS["kiln_run_info"])
            info.add_metric([self._run, started.model], {})
            yield info
            if started.steps:
                yield _metric("kiln_train_planned_steps", started.steps)
        if recent := list(self._recent):
            yield _metric("kiln_train_step", recent[-1].step)
            yield _metric("kiln_train_loss", recent[-1].loss)
            yield _metric("kiln_train_learning_rate", recent[-1].lr)
            # Measured up to the scrape, so that it falls when training stalls.
            speed = sum(step.samples for step in recent[1:]) / max(time.time() - recent[0].time, 1e-6)
            yield _metric("kiln_train_samples_per_second", speed)


def is_counter(name: str) -> bool:
    return name.endswith("_total")


def _gpu_metrics(gpus: tuple[GpuUsage, ...]) -> Iterator[Metric]:
    for field, (name, _) in GPU_METRICS.items():
        family = _labeled_gauge(name)
        for gpu in gpus:
            if (value := getattr(gpu, field)) is not None:
                family.add_metric([str(gpu.index), gpu.name, gpu.uuid], value)
        yield family


def _container_metrics(usage: Usage) -> Iterator[Metric]:
    for field, (name, _) in CONTAINER_METRICS.items():
        yield _metric(name, getattr(usage, field))


def _labeled_gauge(name: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(name, _DESCRIPTIONS[name], labels=LABELS[name])


def _metric(name: str, value: float) -> Metric:
    family = CounterMetricFamily if is_counter(name) else GaugeMetricFamily
    return family(name, _DESCRIPTIONS[name], value=value)
