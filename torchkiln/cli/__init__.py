"""The `torchkiln` command."""

import errno
import signal
import sys
from itertools import takewhile

import docker
import requests
import typer

from torchkiln.cli import autodl
from torchkiln.cli.images import build, diff, fetch, prune, push, verify
from torchkiln.cli.matrix import add, init, list_cells, lock, pick, render
from torchkiln.cli.options import Command, Group, PassthroughCommand, choose_matrix, exit_on_signal
from torchkiln.cli.run import install, run, runs, spec
from torchkiln.errors import BuilderError, ChildFailedError, DiskFullError, InputError, MachineError

_HELP = """Build hash-locked, bit-reproducible PyTorch images, and run them.

The matrix, images/matrix.toml, lists the images to build. A cell is one PyTorch and CUDA combination in it, such as
2.10.0-cuda12.8. Each cell comes in flavors: runtime for training, and dev, which adds SSH and Jupyter.

\b
Examples:
  torchkiln list                   show the cells
  torchkiln build                  build the default cell's image
  torchkiln run -- train           train in a container
  torchkiln install --prefix env   install the same packages without Docker
"""

app = typer.Typer(
    cls=Group,
    help=_HELP,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.callback()(choose_matrix)
app.command("list", cls=Command)(list_cells)
for command in (pick, lock, render, fetch, build, push, run, runs, verify, diff, prune, init, add, spec, install):
    app.command(cls=PassthroughCommand if command in (run, spec) else Command)(command)
app.add_typer(autodl.app, name="autodl")


def main() -> None:
    signal.signal(signal.SIGTERM, exit_on_signal)  # to remove containers, and warn of billing instances
    try:
        app(_matrix_first(sys.argv[1:]), prog_name="torchkiln")
    except ChildFailedError as failure:
        sys.exit(failure.exit_status)
    except (BuilderError, docker.errors.DockerException, OSError, RecursionError) as error:
        explained = explain(error)
        print(explained, file=sys.stderr)
        sys.exit(explained.exit_status)


def _matrix_first(words: list[str]) -> list[str]:
    """Move `--matrix` to the front: it is a global option, but is also accepted after the command."""
    for start, word in enumerate(takewhile(lambda word: word != "--", words)):
        if word.partition("=")[0] == "--matrix":
            end = start + (1 if "=" in word else 2)
            return words[start:end] + words[:start] + words[end:]
    return words


def explain(error: Exception) -> BuilderError:
    """Give a cause and a fix to the disk, file and Docker errors that any command can raise."""
    if isinstance(error, BuilderError):
        return error
    if isinstance(error, RecursionError):
        return InputError("a file is nested too deeply to be read.", "check the requirements and the locks.")
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "no space left" in str(error).lower():
        return DiskFullError(f"the disk is full: {error}")
    if isinstance(error, docker.errors.APIError):
        return BuilderError(f"Docker returned an error: {error.explanation}", "fix that, and run the command again.")
    if isinstance(error, docker.errors.DockerException | requests.RequestException):
        return MachineError(
            f"the Docker daemon stopped responding: {error}",
            "check that it is running and has disk space, and try again.",
        )
    return InputError(
        f"cannot use a file: {error}.", "check the path and its permissions. TORCHKILN_CACHE moves the downloads."
    )
