"""Which metric selects the best weights, and in which direction."""

import math
import re

from kiln.errors import InputError
from kiln.tasks import Task
from kiln.tasks.objectives.base import metric_name
from kiln.trainer.evaluation.loop import Evaluation

_LOWER = re.compile(r"(.+_)?(loss|error|mae|r?mse|perplexity|wer|cer)")
_HIGHER = re.compile(
    r"(.+_)?(acc|accuracy|f1|precision|recall|auc|pearson|spearman|r2|m?iou|dice|bleu|rouge\w*|map|margin)"
)


def goal_of(task: Task, asked: str | None, evaluation: Evaluation) -> tuple[str, str]:
    """`asked` is --metric."""
    metrics = evaluation.metrics
    if asked:
        return _asked_goal(task, asked, evaluation)
    goal = task.goal or (("max", "accuracy") if "accuracy" in metrics else ("min", "loss"))
    if not isinstance(goal, tuple | list) or len(goal) != 2 or goal[0] not in ("max", "min") or goal[1] not in metrics:
        cause = (
            f"the task's goal cannot be {task.goal!r}."
            if task.goal
            else "the task has no loss and no goal to validate by."
        )
        raise InputError(cause, f'set goal = ("max", NAME) or ("min", NAME), with one of: {", ".join(metrics)}.')
    return goal[0], goal[1]


def _asked_goal(task: Task, asked: str, evaluation: Evaluation) -> tuple[str, str]:
    direction, _, name = asked.rpartition(":")
    if (name := name if name in evaluation.metrics else metric_name(name)) not in evaluation.metrics:
        raise InputError(f"there is no metric {name}.", f"set --metric to one of: {', '.join(evaluation.metrics)}.")
    if not direction and task.goal and task.goal[1] == name:
        direction = task.goal[0]
    if not direction and name in evaluation.higher_is_better:
        direction = "max" if evaluation.higher_is_better[name] else "min"
    if direction := direction or ("min" if _LOWER.fullmatch(name) else "max" if _HIGHER.fullmatch(name) else ""):
        return direction, name
    raise InputError(
        f"cannot tell whether a higher {name} is better.", f"use --metric max:{name} or --metric min:{name}."
    )


def score_of(metrics: dict[str, float], goal: tuple[str, str]) -> list[float]:
    """Higher is better. The loss breaks ties."""
    value = metrics[goal[1]] if goal[0] == "max" else -metrics[goal[1]]
    return [value if math.isfinite(value) else -1e308, -metrics.get("loss", 0)]
