"""The `torchkiln` command."""

import errno
import signal
import sys
from itertools import takewhile

import docker
import requests
import typer

from torchkiln.cli import (
    autodl,
    build,
    cells,
    fetch,
    init,
    install,
    lock,
    options,
    prune,
    push,
    render,
    run,
    spec,
    verify,
)
from torchkiln.errors import BuilderError, DiskFullError, InputError, MachineError, Reported

app = typer.Typer(
    help="Build hash-locked, bit-reproducible PyTorch images, and run them.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.callback()(options.choose_matrix)
app.command("list")(cells.list_cells)
app.command("pick")(cells.pick_cell)
app.command()(lock.lock)
app.command()(render.render)
app.command()(fetch.fetch)
app.command()(build.build)
app.command()(push.push)
app.command(cls=options.TakesCommand)(run.run)
app.command()(verify.verify)
app.command()(prune.prune)
app.command()(init.init)
app.command(cls=options.TakesCommand)(spec.spec)
app.command()(install.install)
app.add_typer(autodl.app, name="autodl")


def main() -> None:
    signal.signal(signal.SIGTERM, options.exit_on_signal)  # so that nothing is left running, or billing untold
    try:
        app(_matrix_first(sys.argv[1:]), prog_name="torchkiln")
    except Reported as failure:
        sys.exit(failure.exit_status)
    except (BuilderError, docker.errors.DockerException, OSError, RecursionError) as error:
        explained = explain(error)
        print(explained, file=sys.stderr)
        sys.exit(explained.exit_status)


def _matrix_first(words: list[str]) -> list[str]:
    """`--matrix` belongs to the whole program, and people write it after the command too."""
    for start, word in enumerate(takewhile(lambda word: word != "--", words)):
        if word.partition("=")[0] == "--matrix":
            end = start + (1 if "=" in word else 2)
            return words[start:end] + words[:start] + words[end:]
    return words


def explain(error: Exception) -> BuilderError:
    """Faults of the machine, which can strike in any command, in the same form as the rest."""
    if isinstance(error, BuilderError):
        return error
    if isinstance(error, RecursionError):
        return InputError("a file is nested too deeply to be read.", "check the requirements and the locks.")
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "no space left" in str(error).lower():
        return DiskFullError(f"the disk is full: {error}")
    if isinstance(error, docker.errors.APIError):
        return BuilderError(f"Docker refused: {error.explanation}", "mend that, and run the command again.")
    if isinstance(error, docker.errors.DockerException | requests.RequestException):
        return MachineError(
            f"the Docker daemon stopped answering: {error}", "check that it runs and has disk space, and try again."
        )
    return InputError(
        f"cannot use a file: {error}.", "check the path and its permissions. TORCHKILN_CACHE moves the downloads."
    )
