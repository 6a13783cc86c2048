"""The system's ssh, with one shared connection, and what a first look at the machine finds."""

import getopt
import os
import re
import shlex
import shutil
import subprocess
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from torchkiln.autodl.api import RUNNING, Account, Api
from torchkiln.errors import BuilderError, InputError, MachineError
from torchkiln.files import sha256_json
from torchkiln.matrix.gpus import GpuModel
from torchkiln.matrix.model import Platform

SSH_FAILED = 255
_BEGIN = "torchkiln-output-begins"
"""A login script may print a banner first."""
_OPTIONS = "46AaCfGgKkMNnqsTtVvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:O:o:P:p:Q:R:S:W:w:"
_DROPPED = "DfGgLMNnOQRsTtVW"
"""A provider's line often forwards a port for Jupyter, which a second connection could not take, and runs nothing."""
_PROBE = r"""
for base in "$HOME/autodl-tmp" /root/private_data "$HOME"; do [ -d "$base" ] && [ -w "$base" ] && break; done
if [ -d "$base/torchkiln" ]; then base=$base/torchkiln own=''; else own=/torchkiln; fi
printf 'base=%s\n' "$(cd "$base" && pwd -P)$own"
echo "system=$(uname -s) $(uname -m)"
echo "free=$(($(stat -f -c '%a * %S' "$base")))"
for program in rsync curl wget docker; do command -v $program >/dev/null && echo "has=$program"; done
if command -v nvidia-smi >/dev/null; then
    # An old driver does not know the compute capability.
    for fields in name,driver_version,compute_cap name,driver_version; do
        gpus=$(timeout 20 nvidia-smi --query-gpu=$fields --format=csv,noheader 2>&1) && break
        gpus="? $gpus"
    done
    printf '%s\n' "$gpus" | sed 's/^/gpu=/'
fi
"""


class ConnectionLostError(BuilderError):
    def __init__(self, host: "Host") -> None:
        super().__init__(
            f"the connection to {host.name} failed; ssh's reason is above.",
            "run the same command again. It goes on where it was, and a run that has started is still running.",
        )


@dataclass(frozen=True)
class Host:
    name: str
    options: tuple[str, ...] = ()
    _processes: set["subprocess.Popen[bytes]"] = field(default_factory=set, compare=False, repr=False)
    _is_cancelled: threading.Event = field(default_factory=threading.Event, compare=False, repr=False)

    @classmethod
    def parse(cls, text: str) -> "Host":
        """Whatever ssh takes, with or without the word ssh; or the name of an instance on AutoDL."""
        if not shutil.which("ssh"):
            raise MachineError("`ssh` is not on PATH.", "install OpenSSH's client.")
        if instance := _autodl_instance(text := text.strip().removeprefix("$ ")):
            return instance
        fix = "give USER@HOST, a name from ~/.ssh/config, or the provider's line in quotes: 'ssh -p PORT root@HOST'."
        try:
            words = shlex.split(text)
            given, names = getopt.gnu_getopt(words[1:] if words[:1] == ["ssh"] else words, _OPTIONS)
        except ValueError:
            raise InputError("--host has a quote that is not closed.", fix) from None
        except getopt.GetoptError as error:
            raise InputError(f"--host cannot be {text!r}: {error}.", fix) from None
        if len(names) != 1:
            raise InputError(f"--host cannot be {text!r}.", fix)
        options = [word for flag, value in given if flag[1] not in _DROPPED for word in (flag, value) if word]
        if with_port := re.fullmatch(r"([^:/]+):(\d+)", names[0]):
            return cls(with_port[1], (*options, "-p", with_port[2]))
        return cls(names[0], tuple(options))

    @property
    def ssh(self) -> list[str]:
        """Without the destination. The first value of an option wins, so the user's own come first."""
        # A socket's path has at most 104 bytes, which macOS's own temporary folder would use up.
        (sockets := Path(f"/tmp/torchkiln-{os.getuid()}")).mkdir(mode=0o700, exist_ok=True)
        if (status := sockets.lstat()).st_uid != os.getuid() or status.st_mode & 0o077:
            raise MachineError(f"{sockets} is not yours alone.", "remove it.")
        # %C alone is the same for two machines with one address behind different proxies.
        socket = f"{sockets}/{sha256_json([self.name, self.options])[:8]}%C"
        shared = ["ControlMaster=auto", f"ControlPath={socket}", "ControlPersist=10m", "ServerAliveInterval=15"]
        shared += ["RemoteCommand=none", "RequestTTY=no", "ConnectTimeout=20"]
        return ["ssh", *self.options, *(f"-o{option}" for option in shared)]

    @contextmanager
    def process(
        self, words: Sequence[str], stdin: int, stderr: int | None = None
    ) -> Iterator["subprocess.Popen[bytes]"]:
        """ssh or rsync, which ends with an error in the block, or with `cancel`."""
        environ = {name: value for name, value in os.environ.items() if name != "AUTODL_TOKEN"}
        with subprocess.Popen(words, stdin=stdin, stdout=subprocess.PIPE, stderr=stderr, env=environ) as process:
            self._processes.add(process)
            try:
                if self._is_cancelled.is_set():
                    raise ConnectionLostError(self)
                yield process
            except BaseException:
                process.terminate()  # which lets ssh mend the terminal after a prompt
                raise
            finally:
                self._processes.remove(process)

    def cancel(self) -> None:
        """Ends what other threads are doing with the machine."""
        self._is_cancelled.set()
        for process in self._processes.copy():
            process.terminate()

    def is_connected(self) -> bool:
        return not subprocess.run([*self.ssh, "-O", "check", "--", self.name], capture_output=True).returncode

    @contextmanager
    def start(
        self, script: str, *arguments: object, stdin: int = subprocess.DEVNULL
    ) -> Iterator["subprocess.Popen[bytes]"]:
        """Runs a script of sh. Its arguments stay text, and its standard error is ours."""
        command = _for_any_shell(f"echo {_BEGIN}; set -- {shlex.join(map(str, arguments))}\n{script}")
        with self.process([*self.ssh, "--", self.name, command], stdin) as process:
            assert process.stdout
            if not any(line.rstrip().endswith(_BEGIN.encode()) for line in process.stdout):
                raise ConnectionLostError(self)
            yield process
        if process.returncode == SSH_FAILED or process.returncode < 0:
            raise ConnectionLostError(self)

    def call(self, script: str, *arguments: object, stdin: bytes = b"") -> tuple[int, bytes]:
        with self.start(script, *arguments, stdin=subprocess.PIPE) as process:
            assert process.stdout and process.stdin
            feeder = feed(process.stdin, [stdin])
            output = process.stdout.read()
            feeder.join()
        return process.returncode, output

    def run(self, doing: str, script: str, *arguments: object, stdin: bytes = b"") -> bytes:
        status, output = self.call(f"set -e\n{script}", *arguments, stdin=stdin)
        if status:
            raise MachineError(f"{self.name} could not {doing}; its reason is above.", "mend that, and run this again.")
        return output

    def forward_from_there(self, port: int) -> int:
        """Returns the port on the machine's loopback that leads to this one."""
        command = [*self.ssh, "-O", "forward", "-R", f"127.0.0.1:0:127.0.0.1:{port}", "--", self.name]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        if done.returncode or not done.stdout.strip().isdecimal():
            fix = "download the model here with `kiln fetch NAME --to DIR`, and train with --model DIR."
            raise MachineError(f"{self.name} reaches no model hub, and its sshd forwards no ports.", fix)
        return int(done.stdout)


def _for_any_shell(script: str) -> str:
    """The login shell reads it first, and csh and fish differ from sh on quotes, backslashes, `!` and line breaks."""
    plain = re.sub(rb"[^ -~]|['\\!]", lambda found: rb"\0%03o" % ord(found[0]), os.fsencode(script))
    return f"""exec sh -c 'eval "$(printf %b "$1")"' sh '{plain.decode()}'"""


def feed(pipe: IO[bytes], chunks: Iterable[bytes]) -> threading.Thread:
    """In a thread, since the script may answer before it has read all."""

    def write() -> None:
        with suppress(OSError), pipe:
            pipe.writelines(chunks)

    (thread := threading.Thread(target=write, daemon=True)).start()
    return thread


def _autodl_instance(name: str) -> Host | None:
    """An address, or a name that ssh's own configuration has, is not looked up."""
    if not os.environ.get("AUTODL_TOKEN") or re.search(r"[@:]|^ssh |(^| )-|\.[a-z]+$|^[\d.]*$", name):
        return None
    settings = subprocess.run(["ssh", "-G", "--", name], capture_output=True, text=True, check=False).stdout
    is_alias = settings and f"hostname {name.lower()}\n" not in settings
    if is_alias or not (instance := (account := Account(Api(), 30)).named(name)):
        return None
    if instance.status != RUNNING:
        raise InputError(f"{instance} is {instance.status}.", f"torchkiln autodl up --name {instance.uuid}")
    _, *options, _, destination = account.connection(instance).ssh_arguments()
    return Host(destination, tuple(options))


@dataclass(frozen=True)
class Machine:
    base: str
    """torchkiln's folder, on the data disk if the platform has one."""
    platform: Platform
    free_bytes: int
    programs: frozenset[str]
    gpus: list[GpuModel]
    driver: str | None


def probe(host: Host) -> Machine:
    facts: dict[str, list[str]] = {}
    try:
        output = host.call(_PROBE)[1]
    except ConnectionLostError:
        check = f"check that the machine is on and that `{shlex.join(['ssh', *host.options, host.name])}` logs in"
        token = "" if re.search(r"[@.:]", host.name) else " An AutoDL instance's name needs AUTODL_TOKEN."
        cause = f"cannot log in to {host.name}; ssh's reason is above."
        raise BuilderError(cause, f"{check}, and run the same command again.{token}") from None
    for line in os.fsdecode(output).splitlines():
        facts.setdefault(line.partition("=")[0], []).append(line.partition("=")[2])
    platforms: dict[str, Platform] = {"Linux x86_64": "x86_64", "Linux aarch64": "aarch64"}
    if (system := facts.get("system", ["unknown"])[0]) not in platforms or not facts.get("free", [""])[0].isdecimal():
        raise MachineError(f"{host.name} is {system}.", "use Linux on x86_64 or aarch64, with the usual GNU tools.")
    lines = [line for line in facts.get("gpu", ()) if line]
    if lines and lines[0].startswith("? ") and "No devices" not in lines[0]:
        fix = "restart the machine, or rent another."
        raise MachineError(f"nvidia-smi fails on {host.name}: {lines[0].removeprefix('? ')}", fix)
    rows = [line.split(", ") for line in lines if not line.startswith("? ") and ", " in line]
    gpus = [GpuModel(row[0], row[2]) if row[2:] and row[2][:1].isdigit() else GpuModel.named(row[0]) for row in rows]
    driver = rows[0][1] if rows else None
    return Machine(
        facts["base"][0], platforms[system], int(facts["free"][0]), frozenset(facts.get("has", ())), gpus, driver
    )
