"""`kiln data`: inspects a dataset as `train` would read it. Imports torch only for --model."""

import os
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any

import typer

from kiln.cli.flags import given, with_setting_flags
from kiln.data.indexing import IndexedData
from kiln.data.inspection import inspect_data
from kiln.data.overview import some
from kiln.observe.json_text import to_json_text
from kiln.settings import Settings, resolve_settings
from kiln.settings.objectives import CHAT
from kiln.system.checks.finding import Finding
from kiln.utils.imports import importing
from kiln.utils.phases import phase
from kiln.utils.printing import on_one_line, printable

_FLAGS = [
    "val",
    "test",
    "images",
    "objective",
    "model",
    "chat_template",
    "max_length",
    "max_skipped",
    "text_column",
    "pair_column",
    "image_column",
    "label_column",
    "header",
    "sheet",
    "encoding",
    "seed",
    "cache",
]
_MAX_SHOWN = 20


@with_setting_flags(_FLAGS)
def data(
    path: Annotated[
        list[str],
        typer.Argument(metavar="PATH", help="Dataset to inspect, or several to mix, as for train --data."),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
    **flags: str | bool | None,
) -> None:
    """Inspect a dataset: its samples, classes and splits, and any problems that training would meet."""
    with phase("reading the data"):
        report, refusal = inspect_data(resolve_settings(given(flags | {"data": path}), os.environ), _Models())
    text = (
        to_json_text(report, indent=2, encoding=sys.stdout.encoding)
        if as_json
        else printable("\n".join(_lines(report)))
    )
    for copy, origin in () if as_json else sorted(report["origins"].items(), reverse=True):
        text = text.replace(copy, printable(origin))
    print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
    if refusal:
        raise refusal


class _Models:
    def is_chat_model(self, name: str) -> bool:
        from kiln.tasks.models.hub import is_chat_model

        return is_chat_model(name)

    @importing()
    def tokenize(self, data: IndexedData[Any], settings: Settings) -> dict[str, Any]:
        from kiln.tasks.causal_lm.datasets import inspect_tokens

        return inspect_tokens(data, settings)


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"{report['kind']}: {report['samples']:,} samples in {report['path']}, {report['skipped']:,} skipped"
    yield from (f"  {name}: {value}" for name, value in (report["overview"] | report["all_read_as"]).items())
    if report["unused_files"]:
        yield f"  unused files: {on_one_line(some(report['unused_files']))}"
    yield from (f"  example: {example}" for example in report["examples"])
    if report.get("sample"):
        yield f"a sample as {report['model']} sees it, with the trained tokens in ⟦ ⟧:\n{report['sample']}\n"
    elif report["objective"] in CHAT and "model" not in report:
        yield "  add --model NAME to see the trained tokens and the lengths"
    source = f"from {report['val_path']}" if report["val_path"] else "marked" if report["is_marked"] else "held out"
    yield f"{report['train_samples']:,} training samples, {report['val_samples']:,} validation samples ({source})"
    if split := report["split"]:
        yield f"{'train':>9} {'val':>7}  class"
        shown = islice(split.items(), _MAX_SHOWN)
        yield from (f"{train:>9,} {val:>7,}  {on_one_line(name)}" for name, (train, val) in shown)
        yield from _rest(len(split), "classes")
    yield from (f"skipped {sample['name']}: {sample['cause']}." for sample in report["unreadable"][:_MAX_SHOWN])
    yield from _rest(len(report["unreadable"]), "skipped")
    yield from (str(Finding(**finding)) for finding in report["findings"])


def _rest(count: int, what: str) -> list[str]:
    return [f"and {count - _MAX_SHOWN:,} more {what}, which --json lists"] if count > _MAX_SHOWN else []
