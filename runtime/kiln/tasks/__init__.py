"""What is trained: the public `Task` interface, and the built-in vision and text tasks, which subclass it."""

from kiln.data.loading.source import Sample, Source
from kiln.tasks.task import Defaults, SamplePreview, Task, Tensors

Recipe, Shown = Defaults, SamplePreview  # the released names

__all__ = ["Defaults", "Recipe", "Sample", "SamplePreview", "Shown", "Source", "Task", "Tensors"]
