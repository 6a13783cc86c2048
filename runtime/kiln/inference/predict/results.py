"""Prediction results. The fields are the keys of the --json output, and `str` gives the plain output."""

from dataclasses import dataclass

from kiln.utils.printing import on_one_line, printable


@dataclass(frozen=True, kw_only=True)
class Classified:
    input: str
    label: str
    probability: float
    probabilities: dict[str, float]

    def __str__(self) -> str:
        return f"{on_one_line(self.label)}\t{self.probability:.4f}\t{on_one_line(self.input)}"


@dataclass(frozen=True, kw_only=True)
class Generated:
    input: str
    text: str
    """The generated text, without the prompt."""

    def __str__(self) -> str:
        return printable(self.input + self.text)


def classified(input: str, classes: list[str], probabilities: list[float]) -> Classified:
    by_class = dict(zip(classes, probabilities, strict=True))
    label = max(by_class, key=by_class.__getitem__)
    return Classified(input=input, label=label, probability=by_class[label], probabilities=by_class)
