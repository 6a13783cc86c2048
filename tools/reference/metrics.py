"""metrics.md: the Prometheus metrics."""

from collections.abc import Iterable

from kiln.observe.prometheus import CONTAINER_METRICS, GPU_METRICS, LABELS, TRAINING_METRICS, is_counter
from tools.reference.markup import code, table


def blocks() -> dict[str, str]:
    return {
        "training": _table(TRAINING_METRICS.items()),
        "gpus": _table(GPU_METRICS.values()),
        "container": _table(CONTAINER_METRICS.values()),
    }


def _table(metrics: Iterable[tuple[str, str]]) -> str:
    rows = [(_with_labels(name), "counter" if is_counter(name) else "gauge", text) for name, text in metrics]
    return table(("Metric", "Type", "Description"), rows)


def _with_labels(name: str) -> str:
    return code(name + "{" + ",".join(LABELS[name]) + "}" if name in LABELS else name)
