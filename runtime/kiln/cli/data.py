"""`kiln data`: reads all of a dataset as `train` would, and reports on it. Imports torch only for --model."""

import os
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import islice
from typing import Annotated, Any

import typer

from kiln.cli.options import given, with_setting_flags
from kiln.console import importing, on_one_line, phase, print_escaped, printable, some
from kiln.data.indexing import (
    begin_indexing,
    files_of,
    objective_rows,
    reading_of,
    test_row,
    text_layout,
    unused_files,
)
from kiln.data.sources import data_of
from kiln.data.splits import check_data_quality, require_trainable
from kiln.data.tables import Row
from kiln.data.tables.cells import LIST
from kiln.data.tokens import Counted, count_text
from kiln.data.vision.index import index_image_data
from kiln.errors import Finding, InputError
from kiln.observe.events import to_json_text
from kiln.settings import Settings, resolve_settings
from kiln.settings.resolve import applicable_to
from kiln.settings.specs import CHAT

_EXAMPLES = 3
_EXAMPLE_CHARACTERS = 80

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


def inspect_data(settings: Settings) -> tuple[dict[str, Any], InputError | None]:
    """The report, and the error that `train` would raise for this data, if any."""
    found = data_of(settings)
    data = begin_indexing(found, applicable_to(found.kind, settings), None, _is_chat_model)
    tokens: dict[str, Any] = {}
    if found.kind == "text":
        settings = replace(settings, objective=data.objective)
        data.open_tables(text_layout(found, settings))
        if data.objective in CHAT and (settings.model or settings.chat_template or settings.max_length):
            with importing():
                from kiln.tasks.causal_lm.task import inspect_tokens

                tokens = inspect_tokens(data, applicable_to(found.kind, settings))
        else:
            data.index_tables(lambda table: Counted(count_text(table)))
    else:
        index_image_data(data, settings, decode=True)
    splits, table = data.splits(settings), data.tables.get("train")
    reading = {"files": files_of(data, "train")} if found.mixed_in or (table and table.files != (found.train,)) else {}
    reading |= reading_of([index.samples for index in data.indexes.values()], has_encoding=bool(settings.encoding))
    counts = zip(splits.counts(splits.train).tolist(), splits.counts(splits.val).tolist(), strict=True)
    rows = (row for row in (table.rows() if table else ()) if isinstance(row, Row))
    report = {
        "kind": "text" if found.kind == "text" else "images",
        "objective": splits.objective,
        "samples": len(data.labeled("train")),
        "classes": data.labeled("train").counts(),
        "skipped": splits.skipped,
        "path": found.train,
        "val_path": found.val if "val" in data.indexes else None,
        "is_marked": "val" in splits.marked,
        "test_path": found.test if "test" in data.indexes else None,
        "origins": {str(copy): origin for copy, origin in found.origins.items()},
        "read_as": table.describe() if table else {},
        "all_read_as": reading,
        "overview": objective_rows(data, splits) | test_row(data, splits) | tokens.pop("overview", {}),
        **tokens,
        "unused_files": unused_files(data),
        "examples": [_example(row) for row in islice(rows, _EXAMPLES)],
        "train_samples": len(splits.train),
        "val_samples": len(splits.val),
        "test_samples": len(splits.test or ()),
        "split": dict(zip(splits.classes, counts, strict=False)),
        "unreadable": list(map(asdict, splits.unreadable)),
        "findings": list(map(asdict, check_data_quality(splits))),
    }
    try:
        require_trainable(splits, settings.max_skipped)
    except InputError as refusal:
        return report, refusal
    return report, None


def _is_chat_model(name: str) -> bool:
    from kiln.hub import is_chat_model  # it imports torch

    return is_chat_model(name)


def _example(row: Row) -> str:
    if row.conversation:
        turns = (
            (turn["role"], turn["content"] or str(turn.get("tool_calls", ""))) for turn in row.conversation.messages
        )
        return ", ".join(f"{role} {text[:_EXAMPLE_CHARACTERS]!r}" for role, text in islice(turns, _EXAMPLES))
    texts = " and ".join(repr(text[:_EXAMPLE_CHARACTERS]) for text in (row.text, row.pair) if text is not None)
    if row.label is None:
        return texts
    return f"{texts} is {list(filter(None, row.label.split(LIST))) if row.label.startswith(LIST) else row.label!r}"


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
        report, refusal = inspect_data(resolve_settings(given(flags | {"data": path}), os.environ))
    text = (
        to_json_text(report, indent=2, encoding=sys.stdout.encoding)
        if as_json
        else printable("\n".join(_lines(report)))
    )
    for copy, origin in () if as_json else sorted(report["origins"].items(), reverse=True):
        text = text.replace(copy, printable(origin))
    print_escaped(text, sys.stdout)
    if refusal:
        raise refusal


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
