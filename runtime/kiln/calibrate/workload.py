"""Sizes the work without running it."""

from torch import nn

from kiln.data.loader import read_samples
from kiln.engine.course import Course
from kiln.plan import Workload
from kiln.tasks import Task


def size_up(task: Task, model: nn.Module, course: Course) -> Workload:
    (sample,) = read_samples(task.train_set, course.order.draws(0)[:1])
    return Workload(
        steps=course.steps,
        batch_size=course.order.batch_size,
        batch_bytes=course.order.batch_size * sum(field.nbytes for field in sample.fields.values()),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        convolutional=any(isinstance(module, nn.Conv2d) for module in model.modules()),
    )
