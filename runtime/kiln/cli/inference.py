"""The commands that take a model: predict, chat, eval, export, merge and fetch."""

import codecs
import json
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from kiln.cli.options import given, with_setting_flags
from kiln.console import importing, on_one_line, phase, print_escaped, printable
from kiln.errors import Finding, InputError, print_stderr
from kiln.inference.trained_run import open_run
from kiln.observe.events import to_json_text
from kiln.observe.terminal import baseline_warning
from kiln.settings import resolve_settings
from kiln.settings.specs import LANGUAGE_MODELING
from kiln.system.environment import run_named
from kiln.trainer.session import prepare_machine, require_recent_torch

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


Model = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A finished run, a model folder, a PEFT adapter, or a name on the hub."),
]
Device = Annotated[
    str, typer.Option(envvar="KILN_DEVICE", metavar="auto|cpu|cuda|cuda:N", help="Device to run the model on.")
]


def predict(
    run: Model,
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT…",
            help="For an image model: image files, folders, archives or tables. "
            "For a text model: texts, .txt files, tables, or - for standard input.",
        ),
    ],
    device: Device = "auto",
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
    from kiln.data.sampler import Unreadable
    from kiln.data.tables import Layout
    from kiln.inference.predict import Options, open_inputs, open_model, predictions, writing_csv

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
        with_ids = f", with the column {opened.id_column!r}" if opened.id_column else ""
        print(f"wrote {done:,} predictions to {out}{with_ids}")
    if skipped:
        raise InputError(f"{skipped:,} of the inputs could not be read.", "fix or remove the inputs listed above.")


def _require_known(encoding: str | None) -> None:
    try:
        codecs.lookup(encoding or "utf-8")
    except LookupError:
        raise InputError(f"unknown encoding {encoding!r}.", "use one such as utf-8, gb18030 or cp1252.") from None


def chat(
    run: Model,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="System message.")] = None,
    temperature: Annotated[
        float | None,
        typer.Option(min=0, metavar="X", help="Sampling temperature, or 0 for greedy. Default: the model's own."),
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Maximum number of tokens per answer. Default: 512.")
    ] = None,
    device: Device = "auto",
) -> None:
    """Chat with a chat model. Each line of the input is one message."""
    from kiln.inference.predict import on_device, open_model

    if (finished := open_model(run)).task not in LANGUAGE_MODELING:
        raise InputError(f"{finished.name} is not a language model.", "use kiln predict.")
    with on_device(device, "use a shorter conversation, or --device cpu.") as (target, _):
        with importing(), phase("importing Transformers"):
            from kiln.inference.chat import Chat, ChatOptions

        options = ChatOptions(system=system, temperature=temperature, max_new_tokens=max_new_tokens)
        Chat(finished, target, options).run(_typed_lines())


def _typed_lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.decode(errors="replace") for line in sys.stdin.buffer)
        return
    with suppress(ImportError):
        import readline  # noqa: F401  (it gives `input` line editing)
    print_stderr("/clear starts over, and /exit or Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            yield input("> ").encode(errors="replace").decode()
    print()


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
        machine = prepare_machine(settings, out=None)
        with importing(), phase("importing PyTorch"):
            from kiln.inference.evaluate import Options, evaluate_subject
            from kiln.inference.subject import open_subject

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
    print_escaped(text, sys.stdout)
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
                yield f"{title:<10} {on_one_line(answer[key][:_WIDTH])}{'…' if len(answer[key]) > _WIDTH else ''}"
    if "objective" in report and (per_class := report.get("per_class")):
        yield f"\n{'precision':>9} {'recall':>7} {'f1':>7} {'samples':>8}  class"
        for name, row in islice(per_class.items(), _MAX_SHOWN):
            yield "{precision:>9.4f} {recall:>7.4f} {f1:>7.4f} {samples:>8,}  ".format(**row) + on_one_line(name)
        if len(per_class) > _MAX_SHOWN:
            yield f"and {len(per_class) - _MAX_SHOWN:,} more classes, which --json lists"


def export(
    run: Annotated[
        Path,
        typer.Argument(metavar="RUN", help="Folder of a finished run. With --hub, also one that kiln merge wrote."),
    ],
    onnx: Annotated[Path | None, typer.Option(metavar="FILE", help="ONNX file to write, such as model.onnx.")] = None,
    hub: Annotated[
        str | None,
        typer.Option(metavar="USER/NAME", help="Repository on the Hugging Face Hub to upload to, with a model card."),
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Make a new repository public. Default: private.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Export a run's model to ONNX, checked against PyTorch, or upload it to the Hugging Face Hub."""
    if onnx and not hub and not public:
        _to_onnx(run, onnx, as_json=as_json)
    elif hub and not onnx:
        _to_hub(run, hub, public=public, as_json=as_json)
    else:
        raise InputError("export needs one destination.", "give either --onnx FILE, or --hub USER/NAME [--public].")


def _to_hub(run: Path, repository: str, *, public: bool, as_json: bool) -> None:
    from kiln.inference.predict import open_model

    finished = open_model(str(run_named(run).absolute()))
    with redirect_stdout(sys.stderr), phase("uploading the model"):
        with importing():
            from kiln.inference.publish import upload
            from kiln.tasks.models.layers import require_packages

        require_packages("text", "huggingface_hub")
        done = upload(finished, repository, public=public)
    said = f"uploaded {len(done.files)} files to {done.url}, which is {'private' if done.private else 'public'}"
    print(json.dumps(asdict(done), indent=2) if as_json else said)


def _to_onnx(run: Path, onnx: Path, *, as_json: bool) -> None:
    finished = open_run(run)
    with redirect_stdout(sys.stderr), phase("exporting the model"):  # a user's task may print
        from kiln.tasks.models.layers import require_packages

        require_packages("onnx", "onnx", "onnxruntime", "onnxscript")
        from kiln.inference.export import TOLERANCE, export_onnx

        exported = export_onnx(finished, onnx)
    files, comparison = [str(file) for file in exported.files], exported.comparison
    if as_json:
        document = {"files": files, "exporter": exported.exporter, **asdict(comparison), "tolerance": TOLERANCE}
        print(json.dumps(document, indent=2))
        return
    inputs = ", ".join(f"{name} ({_shape(shape)})" for name, shape in comparison.inputs.items())
    trials = " and ".join(map(_shape, comparison.compared_at))
    print(f"wrote {' and '.join(files)}: {inputs} -> {', '.join(comparison.outputs)}")
    print(f"largest difference from torch: {comparison.max_difference:.1e} (tolerance {TOLERANCE}), at {trials}")


def _shape(sizes: list[int] | list[int | str]) -> str:
    return " x ".join(map(str, sizes))


def merge(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="Folder of a finished run.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="New folder for the merged model.", show_default=False)],
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Where the base model is, if it has moved.", show_default=False)
    ] = None,
) -> None:
    """Merge a run's LoRA adapter into its base model, as a folder that Transformers and vLLM load."""
    finished = open_run(run)
    if finished.is_merged:
        raise InputError(f"{finished.folder} already holds a whole model.", "load that folder as it is.")
    if os.path.lexists(out):
        raise InputError(f"{out} exists.", "give --out a new folder.")
    with importing(), phase("importing PyTorch"):
        from kiln.inference.publish import write_merged

    write_merged(finished, out, base)
    print(f"the merged model is in {out}")


def fetch(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="Name of a Transformers or timm model, or torchvision/NAME.")
    ],
    to: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Folder to copy the model to. Default: the model cache only.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Download a pretrained model, so that `train --model DIR` works offline."""
    with redirect_stdout(sys.stderr):
        from kiln.tasks.models import fetch_model

        fetched = fetch_model(model, to)
    if as_json:
        print(json.dumps(asdict(fetched) | {"folder": str(fetched.folder.absolute())}, indent=2))
    else:
        print(f"{fetched.model} is in {fetched.folder} ({fetched.bytes / 1e6:,.1f} MB).")
        print(f"use it with: train --model {shlex.quote(str(to or model))} --data …")
