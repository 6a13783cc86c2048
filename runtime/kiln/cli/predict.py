"""`kiln predict`: runs inference with a finished run's model."""

import codecs
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kiln.errors import InputError, print_stderr
from kiln.inference.trained_run import open_run
from kiln.observe.json_text import to_json_text
from kiln.settings import resolve_settings


def predict(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="Folder of a finished run.")],
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT…",
            help="For an image model: image files or folders. "
            "For a text model: texts, .txt files, tables, or - for standard input.",
        ),
    ],
    device: Annotated[
        str, typer.Option(envvar="KILN_DEVICE", metavar="auto|cpu|cuda|cuda:N", help="Device to run the model on.")
    ] = "auto",
    batch_size: Annotated[int, typer.Option(min=1, metavar="N", help="Inputs per forward pass.")] = 32,
    max_new_tokens: Annotated[
        int,
        typer.Option(min=1, metavar="N", help="Maximum number of tokens that a language model generates per prompt."),
    ] = 50,
    text_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="Column that holds the text: a name, or a number from 1.")
    ] = None,
    header: Annotated[
        str, typer.Option(metavar="auto|on|off", help="Whether the first row holds the column names.")
    ] = "auto",
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="Sheet to read from an Excel workbook.")] = None,
    encoding: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Text encoding of the input files, such as gb18030. Default: detected."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Run inference with a finished run's model: classify images or texts, or generate text from prompts."""
    from kiln.data.loading.source import Unreadable
    from kiln.data.tables import Layout
    from kiln.inference.predict.run import Options, predictions

    _require_known(encoding)
    has_header = resolve_settings({"header": header}, {}).header
    layout = Layout(labelled=False, text_column=text_column, header=has_header, sheet=sheet, encoding=encoding)
    options = Options(device=device, batch_size=batch_size, max_new_tokens=max_new_tokens, layout=layout)
    answers, skipped, terminal = [], 0, sys.stdout
    with redirect_stdout(sys.stderr):
        for result in predictions(open_run(run), inputs, options):
            if isinstance(result, Unreadable):
                skipped += 1
                print_stderr(f"warning: skipped {result.name}: {result.cause}.")
            elif as_json:
                answers.append(asdict(result))
            else:
                print(result, file=terminal, flush=True)
    if as_json:
        print(to_json_text(answers, indent=2))
    if skipped:
        raise InputError(f"{skipped:,} of the inputs could not be read.", "fix or remove the inputs listed above.")


def _require_known(encoding: str | None) -> None:
    try:
        codecs.lookup(encoding or "utf-8")
    except LookupError:
        raise InputError(f"unknown encoding {encoding!r}.", "use one such as utf-8, gb18030 or cp1252.") from None
