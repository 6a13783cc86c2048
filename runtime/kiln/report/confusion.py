"""The confusion matrix and the most confident misclassifications, ready to render."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

_MOST_CLASSES = 16


@dataclass(frozen=True)
class Row:
    name: str
    cells: list[tuple[int, float]]
    """Each cell's count, and its fraction of the row."""
    recall: float | None


@dataclass(frozen=True)
class Confusion:
    step: int
    samples: int
    wrong: int
    classes: int
    columns: list[str]
    rows: list[Row]
    worst: list[dict[str, Any]]


def confusion_of(mistakes: dict[str, Any]) -> Confusion | None:
    """With many classes, only the most confused are shown, and the others share one column."""
    counts = {(true, predicted): count for true, predicted, count in mistakes.get("confusion", ())}
    if not counts:
        return None
    names: list[object] = mistakes["classes"]

    def name(label: int) -> str:
        return str(names[label] if label < len(names) else label)

    totals: Counter[int] = Counter()
    errors: Counter[int] = Counter()
    for (true, predicted), count in counts.items():
        totals[true] += count
        errors.update(dict.fromkeys((true, predicted), count * (true != predicted)))
    shown = sorted(label for label, _ in errors.most_common(_MOST_CLASSES))
    has_others = len(errors) > len(shown)
    rows = []
    for true in shown:
        cells = [counts.get((true, predicted), 0) for predicted in shown]
        cells += [totals[true] - sum(cells)] * has_others
        recall = counts.get((true, true), 0) / totals[true] if totals[true] else None
        rows.append(Row(name(true), [(count, count / max(1, totals[true])) for count in cells], recall))
    return Confusion(
        step=mistakes["step"],
        samples=totals.total(),
        wrong=errors.total() // 2,
        classes=len(errors),
        columns=[*map(name, shown), *["others"] * has_others],
        rows=rows,
        worst=[each | {key: name(each[key]) for key in ("label", "predicted")} for each in mistakes["worst"]],
    )
