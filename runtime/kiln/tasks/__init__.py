"""What is trained. The built-in tasks use the public `Task` interface and nothing else."""

from kiln.data.loading.source import Sample, Source
from kiln.tasks.task import Recipe, Shown, Task, Tensors

__all__ = ["Recipe", "Sample", "Shown", "Source", "Task", "Tensors"]
