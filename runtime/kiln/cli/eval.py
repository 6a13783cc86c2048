"""`kiln eval`: scores a run, a checkpoint or a published model on a dataset."""

import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from kiln.cli.flags import given, with_setting_flags
from kiln.errors import InputError, print_stderr
from kiln.observe.json_text import to_json_text
from kiln.settings import resolve_settings
from kiln.system.checks.finding import Finding
from kiln.trainer.evaluation.baseline import baseline_warning
from kiln.trainer.setup.session import ready_machine, require_recent_torch
from kiln.utils.imports import importing
from kiln.utils.phases import phase
from kiln.utils.printing import on_one_line, printable

_FLAGS = [
    *("data", "images", "max_skipped", "text_column", "pair_column", "image_column", "label_column"),
    *("header", "sheet", "encoding", "batch_size", "cache", "device", "precision"),
]
_HELP = {
    "data": "Labeled dataset to score, in any form that train reads. A custom task's run needs none.",
    "batch_size": "Samples per forward pass. Default: 32, or more short texts on a GPU.",
    "device": "Device to run the model on.",
    "precision": "Precision of the forward pass. Default: fp32, or bf16 for a language model on a GPU that has it.",
}
_MAX_SHOWN, _ANSWERS_SHOWN, _WIDTH = 30, 3, 100


@with_setting_flags(_FLAGS, _HELP)
def evaluate(
    run: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A finished run, a folder in its checkpoints/, a model folder, a PEFT adapter, or a name on the hub.",
        ),
    ],
    all_rows: Annotated[
        bool, typer.Option("--all-rows", help="Score every row of the run's training data, not only the held-out.")
    ] = False,
    generate: Annotated[
        bool,
        typer.Option("--generate", help="Generate a chat model's answers too: exact match and ROUGE-L."),
    ] = False,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="With --generate: maximum number of tokens per answer. Default: 512, or twice the longest reference.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE.csv", help="With --generate: write each answer, its reference and its scores here."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
    **flags: str | bool | None,
) -> None:
    """Evaluate a run, one of its checkpoints or a published model on a labeled dataset.

    \b
    Examples:
      kiln eval runs/reviews --data test.csv
      kiln eval runs/pets/checkpoints/step-0000000500 --data more-pets --json
      kiln eval runs/chats --data test.jsonl --generate --out answers.csv
    """
    variables = {name: text for name, text in os.environ.items() if name.lower().removeprefix("kiln_") in _FLAGS}
    settings = resolve_settings(given(flags), variables)
    if not generate and (out or max_new_tokens):
        raise InputError(f"{'--out' if out else '--max-new-tokens'} has no effect without --generate.", "add that.")
    require_recent_torch(settings)
    with redirect_stdout(sys.stderr):  # a user's task may print
        machine = ready_machine(settings, out=None)
        with importing(), phase("importing PyTorch"):
            from kiln.evaluate.run import Options, evaluate_subject
            from kiln.evaluate.subject import open_subject

        options = Options(all_rows=all_rows, generate=generate, max_new_tokens=max_new_tokens, out=out)
        with open_subject(run) as subject:
            report = evaluate_subject(subject, settings, machine, options)
    for name, cause in islice((report["unreadable"] | report.get("unanswered", {})).items(), _MAX_SHOWN):
        print_stderr(f"warning: skipped {name}: {cause}.")
    text = (
        to_json_text(report, indent=2, encoding=sys.stdout.encoding)
        if as_json
        else printable("\n".join(_lines(report)))
    )
    print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding), flush=True)
    if warning := baseline_warning(report):
        print_stderr(Finding("model", "warning", warning.cause, warning.fix))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"{report['model']} on {report['data']}: {report['samples']:,} samples, {report['skipped']:,} skipped"
    yield from (f"  {name}: {value}" for name, value in report.get("read_as", {}).items())
    yield from (f"{name:<12} {value:.4f}" for name, value in report.items() if isinstance(value, float))
    if answers := report.get("answers"):
        yield f"\n{len(answers):,} answers were generated, and {report['cut_off']:,} cut off by --max-new-tokens"
        for answer in answers[:_ANSWERS_SHOWN]:
            yield ""
            for title, key in (("prompt", "input"), ("reference", "reference"), ("answer", "text")):
                yield f"{title:<10} {on_one_line(answer[key][:_WIDTH])}{'…' * (len(answer[key]) > _WIDTH)}"
    if "objective" in report and (per_class := report.get("per_class")):
        yield f"\n{'precision':>9} {'recall':>7} {'f1':>7} {'samples':>8}  class"
        for name, row in islice(per_class.items(), _MAX_SHOWN):
            yield "{precision:>9.4f} {recall:>7.4f} {f1:>7.4f} {samples:>8,}  ".format(**row) + on_one_line(name)
        if len(per_class) > _MAX_SHOWN:
            yield f"and {len(per_class) - _MAX_SHOWN:,} more classes, which --json lists"
