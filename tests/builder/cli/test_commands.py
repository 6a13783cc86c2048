import errno

import pytest

from tests.support.commands import torchkiln
from tests.support.web import dead_address
from torchkiln.cli import explain
from torchkiln.errors import redact


def test_list_names_one_default():
    cells = torchkiln("list", "--json").json()
    default = {"name": "2.14.1-cuda13.0", "torch": "2.14.1", "cuda": "13.0", "python": "3.12", "locked": True}
    assert [cell for cell in cells if cell["default"]] == [default | {"default": True}]
    assert "2.4.1-cuda12.1" in torchkiln("list").ok().out


@pytest.mark.parametrize("command", [["build"], ["push", "--registry", "localhost/team"], ["run", "--", "true"]])
def test_no_daemon(command):
    with dead_address() as address:
        torchkiln(*command, env={"DOCKER_HOST": f"tcp://{address}"}).refused(3, "no Docker daemon", address)


@pytest.mark.parametrize("command", ["lock", "fetch", "build", "run"])
def test_an_unknown_cell(command):
    torchkiln(command, "9.9-cuda1").refused(2, "no cell '9.9-cuda1'", "2.14.1-cuda13.0")


def test_an_unknown_flavor():
    torchkiln("build", "--flavor", "slim").refused(2, "no flavor 'slim'", "runtime")


def test_a_command_without_its_dashes():
    torchkiln("run", "train").refused(2, "torchkiln run -- train")


def test_a_missing_matrix(tmp_path):
    torchkiln("--matrix", tmp_path / "none.toml", "list").refused(2, "no matrix at")


@pytest.mark.ci
def test_locked_refuses_a_missing_lock(small):
    small("build", "--locked").refused(2, "no lock", "torchkiln lock")


def test_a_full_disk_is_explained_in_any_command():
    assert "torchkiln prune" in explain(OSError(errno.ENOSPC, "No space left on device")).fix


@pytest.mark.ci
def test_the_matrix_may_be_named_after_the_command(small):
    assert len(torchkiln("list", "--matrix", small.root, "--json").json()) == 2


@pytest.mark.parametrize(
    ("env", "words"), [({"DOCKER_HOST": "ssh://localhost"}, "ssh -L"), ({"DOCKER_TLS_VERIFY": "1"}, "DOCKER_*")]
)
def test_docker_settings_that_cannot_work(env, words, tmp_path):
    torchkiln("build", env=env | {"DOCKER_CERT_PATH": str(tmp_path)} if "DOCKER_HOST" not in env else env).refused(
        3, words
    )


@pytest.mark.parametrize("secret", ["me:se/cret", "token", "me:p@ss"])
def test_credentials_are_hidden(secret):
    assert redact(f"cannot reach https://{secret}@host/simple today") == "cannot reach https://***@host/simple today"
