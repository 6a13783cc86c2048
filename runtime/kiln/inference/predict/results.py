"""Prediction results: as a line of plain output, and as --json."""

from dataclasses import dataclass
from typing import Any

from kiln.data.tables import Row
from kiln.utils.printing import on_one_line, printable

_SHOWN_CHARACTERS = 60


@dataclass(frozen=True)
class Prediction:
    row: Row
    fields: dict[str, Any]
    """From the objective's `predict`; or `text`, which a language model has generated after the prompt."""
    continues_input: bool = True
    is_cut_off: bool = False

    @property
    def answer(self) -> str:
        if "labels" in self.fields:
            return ",".join(self.fields["labels"])
        return (
            f"{self.fields['value']:.7g}"
            if "value" in self.fields
            else str(self.fields.get("label", self.fields.get("text")))
        )

    def to_json(self) -> dict[str, Any]:
        given = {"id": self.row.id, "input": self.row.text, "pair": self.row.pair}
        return {key: value for key, value in given.items() if value is not None} | self.fields

    def among_others(self) -> str:
        """As `str`, but a chat answer of several lines is marked where it begins and ends."""
        if self.continues_input or "\n" not in self.answer:
            return str(self)
        prompt = self.row.text[:_SHOWN_CHARACTERS] + "…" * (len(self.row.text) > _SHOWN_CHARACTERS)
        return f"--- answer to: {on_one_line(prompt)}\n{self}\n--- end"

    def __str__(self) -> str:
        if "text" in self.fields:
            return printable(self.row.text * self.continues_input + self.fields["text"])
        sure = [f"{self.fields['probability']:.4f}"] if "probability" in self.fields else []
        return "\t".join(map(on_one_line, [self.answer, *sure, self.row.text, *filter(None, [self.row.pair])]))
