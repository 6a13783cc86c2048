"""Compares a classifier with always predicting the majority class. Imports no torch."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from kiln.observe.events import Warned

MAJORITY_CLASS = "majority_class"


def majority_class(cells: list[list[int]], classes: Sequence[object]) -> dict[str, Any]:
    """`cells` has the confusion matrix as rows of label, prediction and count."""
    counts: Counter[int] = Counter()
    for label, _, count in cells:
        counts[label] += count
    ((label, count),) = counts.most_common(1)
    right = sum(count for label, predicted, count in cells if label == predicted)
    name = str(classes[label] if label < len(classes) else label)
    return {"label": name, "accuracy": count / counts.total(), "is_beaten": right > count or len(counts) == 1}


def baseline_warning(results: dict[str, Any]) -> Warned | None:
    baseline = results.get(MAJORITY_CLASS)
    if not isinstance(baseline, dict) or baseline["is_beaten"]:
        return None
    cause = f"the model is no better than the majority class: always predicting {baseline['label']!r} has an accuracy "
    cause += f"of {baseline['accuracy']:.1%}, and the model has {results['accuracy']:.1%}"
    cause += f", with a macro F1 of {results['f1']:.2f}." if "per_class" in results else "."
    fix = "if the classes are imbalanced, add --class-weights balanced and judge by F1. Otherwise train for longer, "
    return Warned(cause=cause, fix=f"{fix}try another --lr, and check the labels.")
