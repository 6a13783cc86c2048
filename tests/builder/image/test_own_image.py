"""A team's image in use: its recorded digest, its variables and certificates, and `run`'s options."""

import json

import pytest

from tests.support.commands import call, docker, inspect
from tests.support.registry import write_certificates
from tests.support.small import NAME, NEW

pytestmark = pytest.mark.ci
TAG = f"{NAME}-team:{NEW}-runtime"


@pytest.fixture
def team(built, tmp_path):
    team = built.copy(tmp_path, "team")
    team.edit("[run]", "[run]\ngpus = 0")
    return team


def commit(team):
    for words in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@t", "commit", "-m", "next"]):
        call("git", *words, cwd=team.root).ok()


def test_the_recorded_digest_is_no_part_of_the_code(team):
    team.edit("[flavors", 'code = ["."]\n[flavors')
    commit(team)
    team("build", "--record").ok()
    commit(team)
    assert "as recorded" in team("verify", "--check", "digest").ok().out


def test_run_has_the_matrixs_variables_and_dockers_options(team, tmp_path):
    keys = write_certificates(tmp_path / "keys")
    team.write("ca.pem", (keys / "ca.crt").read_text() + (keys / "client.key").read_text())
    team.edit("[flavors", 'env = { GLAZE = "$HOME \\"a\\"" }\nca_certificates = ["ca.pem"]\n[flavors')
    team.write("vars.env", "# none\r\nA=1 2\r\nB=file\r\n")
    commit(team)
    program = (
        "import os, ssl, json; trusted = [each['subject'] for each in ssl.create_default_context().get_ca_certs()]; "
        "print(json.dumps([dict(os.environ), trusted, open(os.environ['SSL_CERT_FILE']).read(), os.listdir('/keys'), "
        "open('/run/torchkiln/git-state').read()]))"
    )
    options = ["-v", f"{keys}:/keys:ro", "--env-file", "vars.env", "-e", "B=flag", "-e", "C", "-p", "127.0.0.1::80"]
    environ, trusted, bundle, mounted, git = team("run", *options, "--", "python", "-c", program, env={"C": "3"}).json()
    assert [environ[name] for name in ("GLAZE", "A", "B", "C")] == ['$HOME "a"', "1 2", "flag", "3"]
    assert (len(trusted) > 50, "'tests'" in str(trusted), "PRIVATE" in bundle) == (True, True, False)
    assert ("ca.crt" in mounted, environ["TORCHKILN_IMAGE_ID"]) == (True, inspect(TAG)["Id"])
    assert git == call("git", "rev-parse", "HEAD", cwd=team.root).out
    team("run", "-v", "./typo:/data", "--", "true").refused(2, "does not exist")
    team.edit("GLAZE", "HF_TOKEN")
    team("build").refused(2, "secret")


@pytest.mark.release
def test_a_run_gets_its_image_back_from_its_commit(team):
    commit(team)
    program = "import os; print(os.environ['TORCHKILN_IMAGE_ID']); print(open('/etc/torchkiln/image.json').read())"
    image_id, manifest = team("run", "--", "python", "-c", program).ok().out.split("\n", 1)
    image = json.loads(manifest) | {"tag": TAG, "id": image_id}
    git = {"commit": call("git", "rev-parse", "HEAD", cwd=team.root).out.strip(), "diff": ""}
    team.write("runs/a/events.jsonl", json.dumps({"event": "start", "environment": {"image": image, "git": git}}))
    team.publish("helper", "2.0")
    team("lock", NEW, "-P", "helper").ok()
    team("build").ok()
    docker("rmi", image_id)
    again = team("run", "--like", "runs/a", "--", "python", "-c", program).ok()
    assert again.out.startswith(image_id) and "the code here is not the run's" in again.err
