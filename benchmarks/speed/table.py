"""Formats the results as the Markdown tables of docs/concepts/benchmarks.md."""

import statistics
from pathlib import Path
from typing import Any

Runs = list[dict[str, Any]]
_HEAD = [
    "",
    "Runs",
    "Samples/s",
    "× first baseline",
    "Wall time",
    "To first step",
    "Peak memory",
    "Waiting for data",
    "Accuracy",
]


def table_of(work: str, runs: Runs) -> str:
    """Medians, with the range for throughput and accuracy."""
    by_name: dict[str, Runs] = {}
    for run in runs:
        if "failure" not in run:
            by_name.setdefault(run["contender"], []).append(run)
    stock = [name for name in by_name if name.startswith("stock")]
    baseline = max(
        stock, key=lambda name: _median(by_name[name], "samples_per_second"), default=next(iter(by_name), "")
    )
    head = [cell.replace("first baseline", "stock" if stock else "the first") for cell in _HEAD]
    rows = [head[:4] if work == "pipeline" else head]
    rows.append(["---"] * len(rows[0]))
    for name, own in by_name.items():
        speed, digits = _median(own, "samples_per_second"), 0 if work == "pipeline" else 2 if "check" in work else 1
        cells = [
            name,
            str(len(own)),
            f"{speed:,.{digits}f}{_spread(own, 'samples_per_second', f',.{digits}f', ' ({})')}",
        ]
        cells.append(f"{speed / _median(by_name[baseline], 'samples_per_second'):.2f}")
        if work != "pipeline":
            cells += [f"{_median(own, key):.1f} s" for key in ("wall_seconds", "first_step_seconds")]
            cells += [f"{_median(own, 'peak_bytes') / 1e9:.2f} GB", f"{_median(own, 'data_wait_share'):.1%}"]
            accuracy = own[0]["accuracy"]
            cells.append("–" if accuracy is None else _spread(own, "accuracy", ".1%", "{}") or f"{accuracy:.1%}")
        rows.append(cells)
    if work == "accuracy":  # this long workload may share the machine, so its timings are left out
        rows = [[*cells[:2], cells[-1]] for cells in rows]
    rows += [[name, "failed"] for name in dict.fromkeys(run["contender"] for run in runs) if name not in by_name]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def write_into(page: Path, work: str, table: str) -> None:
    """A workload that has no table yet gets a section at the end of the page."""
    text, start, end = page.read_text(), f"<!-- {work} -->\n", "\n<!-- end -->"
    if start not in text:
        text += f"\n### {work}\n\n{start}{end}\n"
    before, _, rest = text.partition(start)
    page.write_text(before + start + table + rest[rest.index(end) :])


def _median(runs: Runs, key: str) -> float:
    return statistics.median(run[key] for run in runs)


def _spread(runs: Runs, key: str, form: str, frame: str) -> str:
    low, high = (format(pick(run[key] for run in runs), form) for pick in (min, max))
    return "" if low == high else frame.format(f"{low}–{high}")
