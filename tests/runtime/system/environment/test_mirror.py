import pytest

from kiln.system import environment
from tests.runtime.system.checks.support import write_manifest

NEAR = "https://near.example"
PROFILE = {
    "pip": f"{NEAR}/simple",
    "apt": f"{NEAR}/debian",
    "apt_security": f"{NEAR}/debian-security",
    "ubuntu": f"{NEAR}/ubuntu",
    "conda": f"{NEAR}/cloud/conda-forge/",
    "models": f"{NEAR}/models",
}
VARIABLES = {
    "PIP_INDEX_URL": f"{NEAR}/simple",
    "UV_DEFAULT_INDEX": f"{NEAR}/simple",
    "HF_ENDPOINT": f"{NEAR}/models",
    "CONDA_CHANNEL_ALIAS": f"{NEAR}/cloud",
    "MAMBA_CHANNEL_ALIAS": f"{NEAR}/cloud",
}
SOURCES = """\
# deb http://far.example/debian sid main
deb {0} trixie main
deb-src [arch=amd64 signed-by=/key.gpg] {0} trixie-updates main
deb {1} trixie-security main
deb file:/srv/local ./
"""
FAR = SOURCES.format("http://far.example/debian", "http://far.example/security")


@pytest.fixture(autouse=True)
def sources_list(environ, tmp_path, monkeypatch):
    environ.clear()
    environ["KILN_MANIFEST"] = write_manifest(tmp_path, mirrors={"near": PROFILE, "bare": {"conda": None}})
    path = tmp_path / "sources.list"
    path.write_text(FAR)
    monkeypatch.setattr(environment, "SOURCES_LIST", path)
    monkeypatch.setattr(environment, "_is_ubuntu", lambda: False)
    return path


def applied(environ, name, **variables):
    environ.update(KILN_MIRROR=name, **variables)
    environment.apply_mirror()
    return {name: environ[name] for name in VARIABLES if name in environ}


def test_a_profile_reaches_every_client(environ, sources_list):
    assert applied(environ, "near") == VARIABLES
    assert sources_list.read_text() == SOURCES.format(PROFILE["apt"], PROFILE["apt_security"])


def test_ubuntu_has_one_archive():
    assert environment.mirrored_sources(FAR, PROFILE, ubuntu=True) == SOURCES.format(
        PROFILE["ubuntu"], PROFILE["ubuntu"]
    )


def test_the_users_own_settings_win(environ):
    variables = applied(environ, "near", HF_ENDPOINT="mine", UV_INDEX_URL="mine")
    assert variables["HF_ENDPOINT"] == "mine"
    assert "UV_DEFAULT_INDEX" not in variables


def test_what_a_profile_lacks_is_left_alone(environ, sources_list):
    assert (applied(environ, "bare"), sources_list.read_text()) == ({}, FAR)


def test_apt_out_of_reach_does_not_stop_the_rest(environ, sources_list, capsys):
    sources_list.unlink()
    assert (applied(environ, "near"), capsys.readouterr().err) == (VARIABLES, "")


def test_an_unknown_name_warns_once_and_lists_the_known(environ, capsys):
    assert applied(environ, "neer") == {}
    environment.apply_mirror()
    cause, fix = capsys.readouterr().err.splitlines()
    assert "'neer'" in cause
    assert fix.endswith("bare, near.")


def test_an_address_in_place_of_a_name_is_not_printed(environ, capsys):
    applied(environ, "https://ada:hunter2@near.example/simple")
    message = capsys.readouterr().err
    assert "KILN_MIRROR is a URL" in message
    assert "hunter2" not in message
