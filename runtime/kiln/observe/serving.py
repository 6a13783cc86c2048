"""Starts the Prometheus sink, whose library is imported only then."""

from pathlib import Path

from kiln.observe.events import Warned
from kiln.observe.stream import Stream
from kiln.system.machine.gpu_monitor import GpuMonitor


def serve_metrics(stream: Stream, gauges: GpuMonitor, run: Path, address: str, port: int) -> None:
    from kiln.observe.prometheus import Prometheus

    try:
        stream.add(Prometheus(gauges, run=str(run).encode(errors="replace").decode(), address=address, port=port))
    except (OSError, UnicodeError) as error:
        cause = f"no metrics are served: cannot listen on {address}:{port}: {getattr(error, 'strerror', error)}."
        stream.emit(Warned(cause=cause, fix="training continues; use another --metrics-port or --metrics-address."))
