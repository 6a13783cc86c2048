"""The public Python API, for notebooks and custom training loops."""

from kiln.api.dataloader import loader
from kiln.api.model_setup import get_plan, prepare, scaler
from kiln.api.resumable import Resumable
from kiln.api.training import fit
from kiln.tasks import Defaults, SamplePreview, Task

__all__ = ["Defaults", "Resumable", "SamplePreview", "Task", "fit", "get_plan", "loader", "prepare", "scaler"]
