"""`kiln chat`: a conversation with a model."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import typer

from kiln.errors import InputError, print_stderr
from kiln.inference.trained_run import open_model
from kiln.settings.objectives import LANGUAGE_MODELING
from kiln.utils.imports import importing
from kiln.utils.phases import phase


def chat(
    run: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A finished run, a model folder, a PEFT adapter, or a name on the hub."),
    ],
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="System message.")] = None,
    temperature: Annotated[
        float | None,
        typer.Option(min=0, metavar="X", help="Sampling temperature, or 0 for greedy. Default: the model's own."),
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Maximum number of tokens per answer. Default: 512.")
    ] = None,
    device: Annotated[
        str, typer.Option(envvar="KILN_DEVICE", metavar="auto|cpu|cuda|cuda:N", help="Device to run the model on.")
    ] = "auto",
) -> None:
    """Chat with a chat model. Each line of the input is one message."""
    from kiln.inference.predict.run import on_device

    if (finished := open_model(run)).task not in LANGUAGE_MODELING:
        raise InputError(f"{finished.name} is not a language model.", "use kiln predict.")
    with on_device(device, "use a shorter conversation, or --device cpu.") as (target, _):
        with importing(), phase("importing Transformers"):
            from kiln.inference.chat import Chat, ChatOptions

        options = ChatOptions(system=system, temperature=temperature, max_new_tokens=max_new_tokens)
        Chat(finished, target, options).run(_lines())


def _lines() -> Iterator[str]:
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
