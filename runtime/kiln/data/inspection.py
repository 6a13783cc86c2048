"""Reads all of the data as `train` would, and reports on it. Imports no torch."""

from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from kiln.data.cache import cache_folder
from kiln.data.overview import files_of, reading_of, unused_files
from kiln.data.quality_checks import check_data_quality
from kiln.data.splits import make_splits, require_trainable
from kiln.data.staging import data_of
from kiln.data.tables import Row
from kiln.data.text.index import count_text, layout_of, open_tables
from kiln.data.vision.bit_depth import bits_in_use, check_bit_depth
from kiln.data.vision.index import index_images
from kiln.errors import InputError
from kiln.settings import Settings
from kiln.settings.applicability import applicable_to

_EXAMPLES = 3
_EXAMPLE_CHARACTERS = 80


def inspect_data(settings: Settings) -> tuple[dict[str, Any], InputError | None]:
    """The report, and the error that `train` would raise for this data, if any."""
    found = data_of(settings)
    layout, is_text = layout_of(applicable_to(found.kind, settings)), found.kind == "text"

    table, val_table, findings = open_tables(found, layout) if is_text else (None, None, list(found.findings))
    if table:
        data, val = count_text(table), count_text(val_table) if val_table else None
        reading = reading_of([data, val] if val else [data], has_encoding=bool(settings.encoding))
        reading = ({"files": files_of(found.train, table)} if found.train.is_dir() else {}) | reading
        inside: list[str | Path] = [*table.unused, *(val_table.unused if val_table else ())]
    else:
        cache, named = cache_folder(settings.cache), {"--data": found.train, "--val": found.val}
        indexes = [index_images(path, flag, cache, decode=True) for flag, path in named.items() if path]
        data, val = indexes[0].samples, indexes[1].samples if found.val else None
        findings += [finding for index in indexes for finding in index.findings]
        headers = np.concatenate([index.headers for index in indexes])
        findings += check_bit_depth(headers, bits_in_use(headers))
        reading, inside = {}, [path for index in indexes for path in index.unused]
    splits = make_splits(data, val, seed=settings.seed, any_order=is_text and layout.labelled, findings=findings)
    counts = zip(splits.counts(splits.train).tolist(), splits.counts(splits.val).tolist(), strict=True)
    rows = (row for row in (table.rows() if table else ()) if isinstance(row, Row))
    report = {
        "kind": found.kind,
        "samples": len(data),
        "classes": data.counts(),
        "skipped": splits.skipped,
        "path": found.train,
        "val_path": None if val is None else found.val,
        "read_as": table.describe() if table else {},
        "all_read_as": reading,
        "unused_files": unused_files(found, inside, has_val=val is not None),
        "examples": [_example(row) for row in islice(rows, _EXAMPLES)],
        "train_samples": len(splits.train),
        "val_samples": len(splits.val),
        "split": dict(zip(splits.classes, counts, strict=False)),
        "unreadable": list(map(asdict, splits.unreadable)),
        "findings": list(map(asdict, check_data_quality(splits))),
    }
    try:
        require_trainable(splits, settings.max_skipped)
    except InputError as refusal:
        return report, refusal
    return report, None


def _example(row: Row) -> str:
    return repr(row.text[:_EXAMPLE_CHARACTERS]) + ("" if row.label is None else f" is {row.label!r}")
