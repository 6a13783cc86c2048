"""What has been released keeps working. names.json only ever grows: add each release's new names to it."""

import inspect
import json
import pkgutil
from importlib import import_module
from pathlib import Path

import pytest
import typer

from kiln.cli import kiln_app
from kiln.settings import resolve_settings
from tests.runtime.settings.test_resolve import EXAMPLES
from torchkiln.cli import app as builder_app

RELEASED = json.loads(Path(__file__).with_name("names.json").read_text())
PROGRAMS = {"kiln": typer.main.get_command(kiln_app()), "torchkiln": typer.main.get_command(builder_app)}


def params_of(words):
    program, *names = words.split()
    command = PROGRAMS[program]
    for name in names:
        command = command.commands[name]
    return command.params


@pytest.mark.parametrize(("command", "flags"), RELEASED["commands"].items(), ids=RELEASED["commands"])
def test_commands_keep_their_flags_and_variables(command, flags):
    params = params_of(command)
    assert set(flags.split()) <= {flag for param in params for flag in (*param.opts, *param.secondary_opts)}
    assert set(RELEASED["variables"].get(command, "").split()) <= {param.envvar for param in params}


@pytest.mark.parametrize("name", RELEASED["settings"].split())
def test_settings_keep_their_flag_config_key_and_variable(name, tmp_path):
    text, value = EXAMPLES.get(name, ("task.py", Path("task.py")))
    needed = {"data": "other"} if name == "val" else {}
    (config := tmp_path / "config.json").write_text(json.dumps({name: text}))
    assert getattr(resolve_settings(needed, {}, config), name) == value
    assert getattr(resolve_settings(needed, {f"KILN_{name.upper()}": text}), name) == value
    assert [param.name for param in params_of("kiln train") if f"--{name.replace('_', '-')}" in param.opts] == [name]


@pytest.mark.parametrize(("module", "names"), RELEASED["modules"].items(), ids=RELEASED["modules"])
def test_modules_keep_their_names(module, names):
    imported = import_module(module)
    assert [name for name in names.split() if name not in imported.__all__ or not hasattr(imported, name)] == []


@pytest.mark.parametrize(("name", "members"), RELEASED["members"].items(), ids=RELEASED["members"])
def test_classes_keep_their_members(name, members):
    found = pkgutil.resolve_name(name)
    annotated = {member for base in found.__mro__ for member in inspect.get_annotations(base)}
    assert set(members.split()) <= {*dir(found), *annotated}


@pytest.mark.parametrize(("name", "parameters"), RELEASED["parameters"].items(), ids=RELEASED["parameters"])
def test_functions_keep_their_parameters_and_need_no_more(name, parameters):
    found, released = inspect.signature(pkgutil.resolve_name(name)).parameters, parameters.split()
    assert list(found)[: len(released)] == released
    assert all(added.default is not added.empty for added in list(found.values())[len(released) :])
