"""Pure: (Machine, Settings, Measurements) → Plan, each choice with its reason. Nothing here imports torch."""

from kiln.plan.choice import Choice, Plan
from kiln.plan.make import make_plan
from kiln.plan.measurements import Measurements, MicroBatchConfig, Probe, Trial, Variant, Workload
from kiln.plan.micro_batch import next_probe
from kiln.plan.trials import next_trial

__all__ = [
    "Choice",
    "Measurements",
    "MicroBatchConfig",
    "Plan",
    "Probe",
    "Trial",
    "Variant",
    "Workload",
    "make_plan",
    "next_probe",
    "next_trial",
]
