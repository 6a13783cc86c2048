"""The public `Task` interface and its types. The built-in tasks are in `vision` and `text`."""

from kiln.data.sampler import Sample, Source
from kiln.plan.inputs import PackingFacts
from kiln.tasks.task import Defaults, SamplePreview, Task, Tensors

__all__ = ["Defaults", "PackingFacts", "Sample", "SamplePreview", "Source", "Task", "Tensors"]
