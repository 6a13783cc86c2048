import re
import shlex
import tomllib
from itertools import takewhile

import pytest
import typer
from typer.testing import CliRunner

from tests.support.commands import CHECKOUT, torchkiln
from torchkiln.cli import app

ROOT = typer.main.get_command(app)
WITH_EXAMPLES = ["", "pick", "lock", "fetch", "build", "push", "run", "verify", "init", "spec", "install", "autodl up"]
TYPER_NOTATION = r"<[a-z][^>]*>|(?<!\$)\{\w+\}|[<>]=|\[(default:|required|env var)"


def walk(command, path=()):
    yield " ".join(path), command
    for name, child in getattr(command, "commands", {}).items():
        yield from walk(child, (*path, name))


COMMANDS = dict(walk(ROOT))
every_command = pytest.mark.parametrize("path", COMMANDS, ids=lambda path: path or "torchkiln")


def help_of(path):
    result = CliRunner().invoke(app, [*path.split(), "--help"], prog_name="torchkiln", terminal_width=78)
    assert result.exit_code == 0, result.output
    return result.output


@every_command
def test_help_shows_no_type_names_and_fits_80_columns(path):
    text = help_of(path)
    assert not re.search(TYPER_NOTATION, text), text
    assert max(map(len, text.splitlines())) <= 80, text


@every_command
def test_every_parameter_has_a_help_text_and_an_upper_case_metavar(path):
    text = help_of(path)
    for param in COMMANDS[path].params:
        assert re.fullmatch(r"[A-Z].+\.", param.help or ""), param.name
        if not getattr(param, "is_flag", False):
            assert (param.metavar or "").isupper() and param.metavar in text, param.name
        if param.param_type_name == "option":
            assert all(flag.islower() for flag in param.opts if flag.startswith("--")), param.opts


@pytest.mark.parametrize("path", ["", "autodl"])
def test_no_summary_is_truncated_in_the_list_of_commands(path):
    rows = help_of(path).partition("Commands:\n")[2].splitlines()
    assert [row.split()[0] for row in rows] == list(COMMANDS[path].commands)
    assert not [row for row in rows if row.endswith("...")]


@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=lambda path: path or "torchkiln")
def test_the_main_commands_have_examples_that_parse(path):
    examples = re.findall(r"^    torchkiln (.+?)(?:  .*)?$", help_of(path), re.MULTILINE)
    assert examples
    for example in examples:
        name = max((name for name in COMMANDS if example.startswith(name)), key=len)
        words = takewhile(lambda word: word != ">", shlex.split(example.removeprefix(name)))
        assert name and name.startswith(path)
        COMMANDS[name].make_context(name, list(words))


def test_help_shows_defaults_choices_and_environment_variables():
    text = " ".join(help_of("push").split())
    for words in ("Required. Environment variable: TORCHKILN_REGISTRY.", "gzip or zstd", "Default: gzip."):
        assert words in text


def test_the_version_is_that_of_pyproject_toml():
    version = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
    assert torchkiln("--version").ok().out == f"torchkiln {version}\n"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("bu", ["build"]), ("run --fl", ["--flavor"]), ("autodl s", ["stock", "ssh", "save-image"])],
)
def test_shell_completion_offers_commands_and_options(typed, offered):
    words = f"torchkiln {typed}"
    env = {"_TORCHKILN_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    assert torchkiln(env=env).ok().out.split() == offered


def test_shell_completion_installs_into_the_home_folder(tmp_path):
    env = {"HOME": str(tmp_path), "_TYPER_COMPLETE_TEST_DISABLE_SHELL_DETECTION": "1"}
    torchkiln("--install-completion", "bash", env=env).ok()
    assert "_TORCHKILN_COMPLETE=complete_bash" in (tmp_path / ".bash_completions/torchkiln.sh").read_text()
    assert "torchkiln.sh" in (tmp_path / ".bashrc").read_text()
