"""Measurements as a run saves them. They hold only for the same work on the same hardware."""

import json
from dataclasses import asdict, replace
from typing import Any, TypeVar

import torch

from kiln.plan import Measurements, Trial, Variant, Workload, make_plan
from kiln.settings import Settings
from kiln.system.machine.info import Machine

Value = TypeVar("Value")

_AFFECTING_SPEED = (
    "tf32",
    "cudnn_autotune",
    "fused_optimizer",
    "micro_batch_size",
    "threads",
    "keep_memory",
    "deterministic",
)


def conditions_of(machine: Machine, settings: Settings, workload: Workload) -> dict[str, Any]:
    plan = make_plan(machine, settings, Measurements(workload=workload))
    sizes = asdict(replace(workload, steps=0, epochs=0, batch_bytes=0, image_bytes=0))
    for name in ("has_narrow_strided_conv", "graph_obstacle", "packing", "warms_up_once"):
        del sizes[name]  # stored measurements lack it
    conditions: dict[str, Any] = {
        "torch": str(torch.__version__),
        "cpu": machine.cpu_name,
        "cpus": machine.cpus,
        "gpus": [gpu.name for gpu in machine.gpus],
        "driver": machine.driver,
        "device": plan.device.value,
        "model": settings.model,
        "sizes": [settings.image_size, settings.max_length],
        "workload": sizes,
        "compile_mode": settings.compile_mode or "default",
        "plan": {name: plan.choices()[name].value for name in _AFFECTING_SPEED},
    }
    conditions |= {} if settings.optimizer == "adamw" else {"optimizer": settings.optimizer}
    conditions |= {"freeze": settings.freeze} if settings.freeze else {}
    if workload.packing:
        conditions |= {"packing": asdict(workload.packing), "quantize": settings.quantize}
        del conditions["packing"]["mean_sample"]
    return json.loads(json.dumps(conditions))


def to_document(measurements: Measurements, conditions: dict[str, Any]) -> dict[str, Any]:
    measured = [trial.compile_seconds for trial in measurements.trials if trial.compile_seconds]
    return {
        "conditions": conditions,
        "trials": [asdict(trial) for trial in measurements.trials],
        "compile_seconds": measured[0] if measured else measurements.compile_seconds,
        "cuda_graphs_failure": measurements.cuda_graphs_failure,
    }


def saved_value(document: dict[str, Any], conditions: dict[str, Any], key: str, kind: type[Value]) -> Value | None:
    value = document.get(key)
    return value if document.get("conditions") == conditions and isinstance(value, kind) else None


def reusable_trials(document: dict[str, Any], conditions: dict[str, Any]) -> tuple[Trial, ...]:
    """Eager trials only: compiling and graphs must be tried again, to find a failure before the first real step."""
    if document.get("conditions") != conditions:
        return ()
    try:
        trials = [
            Trial(variant=Variant(**saved["variant"]), step_seconds=float(saved["step_seconds"]))
            for saved in document["trials"]
            if not saved["variant"]["compile"] and not saved["variant"].get("cuda_graphs")
        ]
    except (KeyError, TypeError, ValueError):  # it is only a cache
        return ()
    return tuple(trials)
