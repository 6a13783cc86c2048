"""`run --host` against a real sshd, which serves one connection on a pipe, with a home and a PATH of its own.

The small matrix has no torch, so `train` is a stand-in. test_remote_job.py has the real one's part.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.builder.autodl.service import TOKEN, serve
from tests.support.commands import CHECKOUT, call
from tests.support.small import Small
from torchkiln.errors import InputError
from torchkiln.matrix.mirrors import Mirror
from torchkiln.remote.environment import HUB
from torchkiln.remote.run import hub_models, hubs_to_try
from torchkiln.remote.ssh import Host

TOOLS = (
    "sh cat cut du env find getconf grep gzip head mkdir mv realpath rm setsid sha256sum sleep stat tail tar "
    "timeout uname wc xargs dirname chmod ln sed flock rmdir"
)
OFFLINE = "--env=HF_HUB_OFFLINE=1"
TRAIN = "import os, sys\n\ndef main():\n    os.execvp(sys.argv[3], sys.argv[3:])\n"
JOB = """
import json, os, pathlib, sys, time
pathlib.Path("started").touch()
while pathlib.Path("wait").exists():
    time.sleep(0.05)
os.makedirs("out", exist_ok=True)
files = sorted(str(path) for path in pathlib.Path().rglob("*") if path.is_file() and path.parts[0] != ".torchkiln")
seen = [sys.argv[1:], os.environ.get("TOKEN"), os.environ.get("OTHER"), files]
pathlib.Path("out/it's $HOME.json").write_text(json.dumps(seen))
sys.exit(7)
"""


@dataclass
class Machine:
    small: Small
    home: Path
    work: Path
    line: str

    def run(self, *command, options=(), **env):
        return self.small("run", "--host", self.line, OFFLINE, *options, "--", *command, cwd=self.work, env=env)

    def runs(self, action):
        return self.small("runs", action, "--host", self.line, cwd=self.work)

    @contextmanager
    def start(self, *command, **options):
        """Yields the terminal's process once the job has started."""
        program = [sys.executable, CHECKOUT / "build.py", "--matrix", self.small.root]
        words = [*program, "run", "--host", self.line, OFFLINE, "--", *command]
        with subprocess.Popen(words, cwd=self.work, env=os.environ | self.small.env, **options) as terminal:
            while not list(self.home.glob("torchkiln/projects/*/*/started")):
                assert terminal.poll() is None
                time.sleep(0.05)
            yield terminal

    @property
    def project(self):
        return next(self.home.glob("torchkiln/projects/*/*"))

    def add_tool(self, name, script=None):
        tool = self.home.parent / "tools" / name
        if script:
            tool.write_text(f"#!/bin/sh\n{script}\n")
            tool.chmod(0o755)
        else:
            tool.symlink_to(shutil.which(name))


@pytest.fixture
def machine(small, tmp_path):
    home, tools, work = (tmp_path / name for name in ("home dir", "tools", "my lab"))
    for folder in (home, tools, work):
        folder.mkdir()
    for name in TOOLS.split():
        (tools / name).symlink_to(shutil.which(name))
    for key in ("key", "host"):
        call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key).ok()
    settings = [f"HostKey {tmp_path}/host", f"AuthorizedKeysFile {tmp_path}/key.pub", "StrictModes no", "UsePAM yes"]
    settings.append(f'ForceCommand HOME="{home}" PATH={tools} /bin/sh -c "echo a banner; $SSH_ORIGINAL_COMMAND"')
    (tmp_path / "sshd_config").write_text("\n".join(settings))
    if not os.getuid():
        Path("/run/sshd").mkdir(exist_ok=True)
    options = [f"ProxyCommand /usr/sbin/sshd -i -f {tmp_path}/sshd_config", f"IdentityFile {tmp_path}/key"]
    options += [f"UserKnownHostsFile {tmp_path}/known", "StrictHostKeyChecking accept-new"]
    (tmp_path / "config").write_text("\n".join(options))
    small.write("runtime/kiln/system/environment.py", "")
    small.write("runtime/kiln/train.py", TRAIN)
    small.edit("[project.scripts]", '[project.scripts]\ntrain = "kiln.train:main"', "runtime/pyproject.toml")
    (work / "job.py").write_text(JOB)
    machine = Machine(small, home, work, f"ssh -F {tmp_path}/config host-{os.urandom(4).hex()}")
    yield machine
    host = Host.parse(machine.line)
    call(*host.ssh, "-O", "exit", host.name)


def result_in(folder):
    return json.loads((folder / "out/it's $HOME.json").read_text())


@pytest.mark.ci
def test_from_a_bare_machine_to_the_result_at_home(machine):
    work, words = machine.work, ["$(touch x)", "a 'b'", "data"]
    call("git", "init", cwd=work).ok()
    for name in (".gitignore", ".env", "ignored", "data/a b"):
        (work / name).parent.mkdir(exist_ok=True)
        (work / name).write_text("ignored\ndata\nout\nstarted\nresults-1\n")
    first = machine.run("python", "job.py", *words, options=["-e", "TOKEN"], TOKEN="s3cret'", OTHER="1")
    assert first.status == 7, first.err
    assert result_in(work) == [words, "s3cret'", None, [".gitignore", "data/a b", "job.py", "started"]]
    assert not [
        file
        for file in (machine.project / ".torchkiln").rglob("*")
        if file.is_file() and b"s3cret" in file.read_bytes()
    ]

    (work / "job.py").write_text(JOB + "# edited")
    second = machine.run("python", "job.py")
    assert ("upload: 1 files" in second.err, "install" in second.err) == (True, False), second.err
    assert result_in(work)[0] == []

    (work / "out/it's $HOME.json").write_text('"mine"')
    assert "results-1" in machine.run("python", "job.py", "third").err
    assert (result_in(work), result_in(work / "results-1")[0]) == ("mine", ["third"])


@pytest.mark.release
def test_a_run_outlives_its_terminal_and_the_same_command_attaches(machine):
    machine.add_tool("rsync")
    (machine.work / "wait").touch()
    with machine.start("python", "job.py") as terminal:
        terminal.kill()
    host = Host.parse(machine.line)
    call(*host.ssh, "-O", "exit", host.name).ok()
    machine.run("python", "other.py").refused(2, "another command")
    (machine.project / "wait").unlink()
    again = machine.run("python", "job.py")
    assert (again.status, "attaching" in again.err, result_in(machine.work)[0]) == (7, True, [])
    assert (machine.project / ".torchkiln/job/home").exists()


@pytest.mark.release
def test_a_waiting_run_is_told_from_a_changed_command_and_a_killed_one(machine):
    (machine.work / "wait").touch()
    with machine.start("python", "job.py") as terminal:
        terminal.kill()
    machine.run("python", "job.py", options=["-e", "LR=1"]).refused(2, "other variables")
    machine.runs("pull").refused(2, "still writing")
    (machine.work / "job.py").write_text(JOB + "# edited")
    with machine.start("python", "job.py", stderr=subprocess.PIPE, text=True) as terminal:
        assert any("before your changes to job.py" in line for line in terminal.stderr)
        stopped = machine.runs("stop")
        rest = terminal.stderr.read()
    assert (stopped.status, terminal.returncode, "results-1" in stopped.err + rest) == (0, 143, False)

    for folder in (machine.project, machine.work):
        (folder / "started").unlink()
    with machine.start("python", "job.py") as terminal:
        terminal.kill()
    pid = machine.project / ".torchkiln/job/pid"
    os.killpg(int(pid.read_text()), signal.SIGKILL)
    with subprocess.Popen(["sh", "-c", "read line", "torchkiln-job-of-another-folder"], stdin=subprocess.PIPE) as other:
        pid.write_text(str(other.pid))  # as after a restart
        lost = machine.runs("logs")
    assert (lost.status, "was killed" in lost.err) == (137, True)


@pytest.mark.ci
def test_a_changed_host_key_is_refused(machine, tmp_path):
    (tmp_path / "known").write_text(f"{machine.line.split()[-1]} {(tmp_path / 'key.pub').read_text()}")
    assert "HAS CHANGED" in machine.run("true").refused(1, "cannot log in").err
    assert not list(machine.home.iterdir())


@pytest.mark.release
def test_the_machine_downloads_what_it_can_and_the_rest_is_uploaded(machine):
    small = machine.small
    small("lock").ok()
    locks = small.locks()
    shutil.copyfile(small.store.path(locks.uv.entries[0].sha256), small.site.root / locks.uv.entries[0].filename)
    small.publish("unused", "1.0")
    helper = next(wheel for wheel in locks.wheels.entries if wheel.name == "helper")
    shutil.move(small.site.root / helper.filename, small.store.path(helper.sha256))
    small("runs", "--host", machine.line, cwd=machine.work)
    (downloads := machine.home / f"torchkiln/downloads-{machine.project.parent.name}").mkdir()
    other = next(wheel for wheel in locks.wheels.entries if wheel.name == "torch")
    (downloads / other.sha256).write_bytes(b"PK")  # as a cut connection leaves it
    done = machine.run("python", "-c", "import helper, torch")
    assert (done.status, "download 4 wheels" in done.err) == (0, True), done.err
    assert done.err.count("cannot download: 1 files") == 4, done.err  # two uploads, each begun and done


@pytest.mark.ci
def test_a_machine_that_does_not_fit_is_refused_before_anything_is_sent(machine):
    machine.add_tool("nvidia-smi", "echo 'NVIDIA B200, 575.1, 10.0'")
    machine.run("true").refused(3, "no cell supports the NVIDIA B200")
    machine.add_tool("nvidia-smi", "echo 'NVIDIA A100, 470.1, 8.0'")
    with (machine.work / "huge").open("wb") as file:
        file.truncate(2 * shutil.disk_usage(machine.home).free)
    refused = machine.run("true").refused(3, "free")
    assert "using 2.0.0-cuda11.7" in refused.err
    assert sum(file.stat().st_size for file in machine.home.rglob("*") if file.is_file()) < 1000
    machine.run("train", "--out", "/data/run").refused(2, "could not come home")


@pytest.mark.parametrize(
    ("text", "name", "options"),
    [
        ("root@gpu.example.test", "root@gpu.example.test", ()),
        ("ssh -p 2222 root@gpu.example.test", "root@gpu.example.test", ("-p", "2222")),
        (
            "ssh root@gpu.example.test -p 2222 -i 'my key' -L 8080:localhost:8080",
            "root@gpu.example.test",
            ("-p", "2222", "-i", "my key"),
        ),
        ("ssh -CNg -L6006:127.0.0.1:6006 root@gpu.example.test -p2222", "root@gpu.example.test", ("-C", "-p", "2222")),
        ("root@gpu.example.test:2222", "root@gpu.example.test", ("-p", "2222")),
    ],
)
def test_a_providers_line_is_taken_as_it_is_pasted(text, name, options, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: name)
    assert Host.parse(text) == Host(name, options)
    with pytest.raises(InputError, match="--host cannot be"):
        Host.parse(f"{text} rm")


@pytest.mark.parametrize("shell", ["sh", "bash", "zsh", "tcsh", "fish"])
def test_arguments_stay_text_in_any_login_shell(shell, monkeypatch):
    if not shutil.which(shell):
        pytest.skip(f"there is no {shell}")
    monkeypatch.setattr(Host, "ssh", ["sh", "-c", f'exec {shell} -c "$3"', "ssh"])
    words = ["a 'b' \"c\"", "$(false) `false` !! *", "one\ntwo\n", "\\\\ \\0041 \\c \\'", "-n", "", "猫\udcff"]
    assert Host("there").run("print", 'printf "%s\\0" "$@"', *words).split(b"\0")[:-1] == list(map(os.fsencode, words))


def test_an_instance_is_found_by_its_name(monkeypatch):
    if not shutil.which("ssh"):
        pytest.skip("there is no ssh")
    with serve() as service:
        monkeypatch.setenv("AUTODL_API_URL", service.url)
        monkeypatch.setenv("AUTODL_TOKEN", TOKEN)
        service.add("off", "shutdown")
        for name in ("pets", "qwen2.5", "my pets", "猫狗"):
            service.add(name, "running")
            assert Host.parse(name) == Host("root@host.invalid", ("-p", "2222"))
        with pytest.raises(InputError, match="is shutdown"):
            Host.parse("off")


def test_a_hub_token_goes_to_no_mirror_that_was_not_named():
    official, other = Mirror(), Mirror(models="https://models.example.test")
    assert hubs_to_try([official, other], [official], {}) == [HUB, other.models]
    assert hubs_to_try([official, other], [official], {"HF_TOKEN": "x"}) == [HUB]
    assert hubs_to_try([other], [other], {"HF_TOKEN": "x"}) == [other.models]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("train --data a.csv --model=org/bert", ["org/bert"]),
        ("train --data a.csv --model org/bert --no-pretrained", []),
        ("train sft.py --model org/bert", []),
        ("train --data pets --model timm/resnet50.a1_in1k", []),
        ("train --data a.csv --model runs/first", []),
    ],
)
def test_only_weights_that_are_needed_download_early(command, expected, tmp_path, monkeypatch):
    (tmp_path / "runs/first").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert hub_models(["org/named"], command.split()) == ["org/named", *expected]


@pytest.mark.ci
def test_a_model_downloads_beside_the_install_and_a_running_job_keeps_its_environment(machine):
    note = "import os, sys; open('fetched', 'w').write(f\"{os.environ['HF_ENDPOINT']}/{sys.argv[1]}\")"
    machine.small.write("runtime/kiln/hub.py", note)
    options = ["run", "--host", machine.line, "--env=HF_ENDPOINT=http://127.0.0.1:1", "--model=org/bert"]
    done = machine.small(*options, "--", "python", "-c", "import torch", cwd=machine.work).ok()
    assert "install the packages" in done.err.partition("beside the install")[2]
    assert (machine.project / "fetched").read_text() == "http://127.0.0.1:1/org/bert"

    machine.small.write("runtime/kiln/hub.py", "")
    with subprocess.Popen([next(machine.home.glob("torchkiln/envs/*/bin/python"))], stdin=subprocess.PIPE):
        machine.run("python", "-c", "").refused(3, "is using it")
