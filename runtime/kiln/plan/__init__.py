"""Pure: (Machine, Settings, Measurements) → Plan, each choice with its reason. Nothing here imports torch."""

from kiln.plan.choice import Choice, Plan
from kiln.plan.make import make_plan
from kiln.plan.measurements import Measurements, Trial, Variant, Workload
from kiln.plan.trials import next_trial

__all__ = ["Choice", "Measurements", "Plan", "Trial", "Variant", "Workload", "make_plan", "next_trial"]
