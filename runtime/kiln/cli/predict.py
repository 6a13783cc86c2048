"""`kiln predict`: runs inference with a model."""

import codecs
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from kiln.errors import InputError, print_stderr
from kiln.inference.trained_run import open_model
from kiln.observe.json_text import to_json_text
from kiln.settings import resolve_settings
from kiln.utils.phases import phase


def predict(
    run: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A finished run, a model folder, a PEFT adapter, or a name on the hub."),
    ],
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT…",
            help="For an image model: image files, folders, archives or tables. "
            "For a text model: texts, .txt files, tables, or - for standard input.",
        ),
    ],
    device: Annotated[
        str, typer.Option(envvar="KILN_DEVICE", metavar="auto|cpu|cuda|cuda:N", help="Device to run the model on.")
    ] = "auto",
    batch_size: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Inputs per forward pass. Default: 32, or more short texts on a GPU."),
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Maximum number of tokens that a language model generates per prompt. Default: 50, or 512 for chat.",
        ),
    ] = None,
    text_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="Column that holds the text: a name, or a number from 1.")
    ] = None,
    pair_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="Column that holds the second text of a pair.")
    ] = None,
    image_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="Column that holds the image, its file name or its id.")
    ] = None,
    id_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="Column to keep in the output. Default: one named like an id.")
    ] = None,
    images: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Folder or archive with the images that a table names.")
    ] = None,
    header: Annotated[
        str, typer.Option(metavar="auto|on|off", help="Whether the first row holds the column names.")
    ] = "auto",
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="Sheet to read from an Excel workbook.")] = None,
    encoding: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Text encoding of the input files, such as gb18030. Default: detected."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write the predictions to this CSV file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Run inference with a model: predict for images or texts, or generate text from prompts."""
    from kiln.data.loading.source import Unreadable
    from kiln.data.tables import Layout
    from kiln.inference.predict.csv_file import writing_csv
    from kiln.inference.predict.run import Options, open_inputs, predictions

    _require_known(encoding)
    layout = Layout(
        labelled=False,
        text_column=text_column or image_column,
        pair_column=pair_column,
        id_column=id_column,
        header=resolve_settings({"header": header}, {}).header,
        sheet=sheet,
        encoding=encoding,
    )
    options = Options(device=device, batch_size=batch_size, max_new_tokens=max_new_tokens)
    answers, done, skipped, terminal = [], 0, 0, sys.stdout
    with redirect_stdout(sys.stderr), ExitStack() as held:
        finished = open_model(run).with_class_names()
        opened = open_inputs(finished, inputs, layout, images)
        write = (
            held.enter_context(writing_csv(out, finished, opened.id_column, pairs=opened.has_pairs)) if out else None
        )
        predicting = None if opened.is_piped else held.enter_context(phase("predicting", "inputs"))
        for result in predictions(finished, opened, options):
            if isinstance(result, Unreadable):
                skipped += 1
                print_stderr(f"warning: skipped {result.name}: {result.cause}.")
                continue
            done += 1
            if predicting:
                predicting.done = done
            if write:
                write(result)
            if as_json:
                answers.append(result.to_json())
            elif not write:
                print(result if opened.is_one_text else result.among_others(), file=terminal, flush=True)
    if as_json:
        print(to_json_text(answers, indent=2, encoding=sys.stdout.encoding))
    elif out:
        print(
            f"wrote {done:,} predictions to {out}" + f", with the column {opened.id_column!r}" * bool(opened.id_column)
        )
    if skipped:
        raise InputError(f"{skipped:,} of the inputs could not be read.", "fix or remove the inputs listed above.")


def _require_known(encoding: str | None) -> None:
    try:
        codecs.lookup(encoding or "utf-8")
    except LookupError:
        raise InputError(f"unknown encoding {encoding!r}.", "use one such as utf-8, gb18030 or cp1252.") from None
