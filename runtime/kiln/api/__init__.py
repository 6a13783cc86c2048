"""What `import kiln` offers to notebooks and hand-written loops."""

from kiln.api.loading import loader
from kiln.api.notebook import fit
from kiln.api.resumable import Resumable
from kiln.api.tuning import get_plan, prepare, scaler
from kiln.tasks import Recipe, Shown, Task

__all__ = ["Recipe", "Resumable", "Shown", "Task", "fit", "get_plan", "loader", "prepare", "scaler"]
