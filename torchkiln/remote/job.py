"""The one job of a project's folder on a machine: started detached, followed, stopped, and brought home."""

import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from torchkiln import progress
from torchkiln.clients.store import Store
from torchkiln.errors import BuilderError, InputError
from torchkiln.files import sha256_json, write_text
from torchkiln.remote.selection import STATE
from torchkiln.remote.ssh import ConnectionLostError, Host, Machine, probe
from torchkiln.remote.transfer import Folder, Workspace

JOB = f"{STATE}/job"
"""The runtime writes `log` and `status` there, and reads `attached` and `home`."""
ENTER = f"{STATE}/enter"
"""A script that runs its arguments in the job's environment."""
OWN_VARIABLES = {"TORCHKILN_JOB": JOB, "TORCHKILN_REMOTE": "1"}
"""The job's own `train` removes the first. Whatever it starts has the second."""
# By its name too, since a machine that has restarted gives the number to another process.
_ALIVE = f"""alive() {{ grep -qFf {JOB}/name "/proc/$(cat {JOB}/pid || echo 0)/cmdline"; }} 2>/dev/null\n"""
_STATE = f"""{_ALIVE}
umask 077
mkdir -p "$1/{STATE}" && cd "$1" || exit
[ -s {STATE}/id ] || cat /proc/sys/kernel/random/uuid >{STATE}/id
state=none
[ ! -e {JOB}/pid ] || state=lost
if alive; then state=running; fi
[ ! -s {JOB}/status ] || state=ended
[ ! -e {JOB}/home ] || state=none
for file in {STATE}/id {JOB}/key {JOB}/name {JOB}/status; do echo "$(cat $file 2>/dev/null)"; done
echo $state
"""
_WRAPPER = f"""
echo $$ >{JOB}/pid
(. {JOB}/variables && rm {JOB}/variables && exec sh {ENTER} "$@") &
echo $! >{JOB}/child
wait $!
status=$?
[ -s {JOB}/status ] || echo $status >{JOB}/status || {{ rm {JOB}/spare && echo $status >{JOB}/status; }}
"""
_START = f"""
cd "$1"
rm -rf {JOB}
(umask 077 && mkdir {JOB} && cat >{JOB}/variables)
echo "$2" >{JOB}/key
echo "$3" >{JOB}/name
head -c 100000 /dev/urandom >{JOB}/spare  # room for the status on a full disk
[ ! -e {STATE}/git-state ] || mv {STATE}/git-state {JOB}/
shift 2
: >{JOB}/attached
setsid sh -c {shlex.quote(_WRAPPER)} "$@" </dev/null >{JOB}/output 2>&1 &
until [ -s {JOB}/child ] || ! kill -0 $! 2>/dev/null; do sleep 0.02; done
"""
_SHOW = f"""{_ALIVE}
cd "$1" || exit
written() {{ stat -c %s {JOB}/log 2>/dev/null || echo 0; }}
shown=${{2:-$(written)}}
show() {{
    more=$(($(written) - shown))
    [ $more -gt 0 ] || return 0
    tail -c +$((shown + 1)) {JOB}/log 2>/dev/null | head -c $more || exit
    shown=$((shown + more))
}}
"""
_FOLLOW = f"""{_SHOW}
while [ ! -s {JOB}/status ] && alive; do
    show
    [ "$(cut -d ' ' -f 4 /proc/$$/stat)" = $PPID ] || exit  # the connection is gone
    true >{JOB}/attached
    sleep 0.2
done
show
cat {JOB}/output >&2
[ "$(stat -f -c %a .)" -gt 2500 ] || echo "warning: the machine's disk is full, so the log may be cut short." >&2
"""
_RELEASE = f"""{_SHOW}
waits=no
alive && waits=yes
[ -e {JOB}/home ] || mv {JOB}/spare {JOB}/home 2>/dev/null || true >{JOB}/home || exit
echo $waits
[ $waits = yes ] || exit 0
while alive; do show && sleep 0.05; done
show
"""
_RECONNECT_SECONDS = (1, 2, 5, 10, 30)
_SECONDS_TO_POWER_OFF = 10
_KILLED = 137

State = Literal["none", "running", "ended", "lost"]
"""`ended` until its result is home. `lost` if it was killed, as when the machine restarts."""


@dataclass
class Job:
    host: Host
    machine: Machine
    workspace: Workspace
    project_key: str
    state: State = "none"
    command_key: str = ""
    name: str = ""
    """Of the last start, if there was one."""
    status: int | None = None
    has_waited: bool = False
    """Whether it was waiting to power off when its result came home."""
    _shown: int = 0

    @classmethod
    def open(cls, host: Host, root: Path, store: Store) -> "Job":
        machine = probe(host)
        # Of this computer too, since a team may share one account there. A Mac's host name changes with its network.
        if not (own := store.folder("hosts") / "id").exists():
            write_text(own, os.urandom(8).hex())
        key = sha256_json([own.read_text(), str(root)])[:8]
        there = Folder(host, f"{machine.base}/projects/{key}/{root.name or 'root'}", "rsync" in machine.programs)
        job = cls(host, machine, Workspace(root, there, own), key)
        job.workspace.record = own.with_name(f"{sha256_json(job.refresh())[:16]}.json")
        return job

    @property
    def path(self) -> str:
        return self.workspace.there.path

    def refresh(self) -> str:
        """Returns the ID of the folder there."""
        lines = self.host.run("make its folder", _STATE, self.path).decode().splitlines()
        identity, self.command_key, self.name, status, state = lines
        self.state, self.status = cast("State", state), int(status) if status else None
        return identity

    def key_of(self, request: object) -> str:
        """With this computer's ID, which the machine lacks, since the request may hold a password."""
        return sha256_json([self.workspace.record.with_name("id").read_text(), request])[:16]

    def use_environment(self, enter: str) -> None:
        self.host.run("note the environment", f'cat >"$1/{ENTER}"', self.path, stdin=os.fsencode(enter))

    def start(self, key: str, command: Sequence[str], variables: Mapping[str, str], git: bytes | None) -> None:
        """The variables go through a file that the job removes, and never through a command line."""
        if git:
            self.host.run("take the diff", f'umask 077\ncat >"$1/{STATE}/git-state"', self.path, stdin=git)
        own = {**variables, **OWN_VARIABLES, **({"TORCHKILN_GIT_STATE": f"{JOB}/git-state"} if git else {})}
        self.name = f"torchkiln-job-{os.urandom(8).hex()}"
        self.host.run("start the run", _START, self.path, key, self.name, *command, stdin=_exports(own))
        self.state = "running"

    def follow(self) -> bool:
        """Shows the log until the job ends. Returns False if the user has detached."""
        pauses, pause = list(_RECONNECT_SECONDS), 0
        while True:
            try:
                time.sleep(pause)
                with self.host.start(_FOLLOW, self.path, self._shown) as process:
                    pauses, pause = list(_RECONNECT_SECONDS), 0
                    self._show(process)
                return True
            except ConnectionLostError:
                if not pauses:
                    raise
                pause = pauses.pop(0)
                progress.note(f"the connection was lost, and the run goes on; trying again in {pause} s")
            except KeyboardInterrupt:
                if not _wants_to_stop():
                    return False
                self.stop()

    def _show(self, process: "subprocess.Popen[bytes]") -> None:
        while chunk := process.stdout.read1():  # type: ignore[union-attr]
            self._shown += sys.stdout.buffer.write(chunk)
            sys.stdout.flush()

    def stop(self) -> None:
        """It saves a checkpoint first. One that has ended may be waiting to power off, and is left to do so."""
        script = f'{_ALIVE}cd "$1"\nif alive && [ ! -s {JOB}/status ]; then kill "$(cat {JOB}/child)" || true; fi'
        self.host.run("stop the run", script, self.path)

    def bring_home(self, *, restores: bool = False) -> int:
        """Returns the exit status. Only then may the machine power off."""
        receipt, name = self.workspace.record.with_suffix(".home"), self.name
        with self.workspace.held():
            if not restores and receipt.exists() and (words := receipt.read_text().split())[0] == name:
                self.has_waited = True  # another terminal has done it, and the machine may be off
                return int(words[1])
            self.refresh()
            if self.state == "running":
                fix = "wait for it with `torchkiln runs logs --host …`, or end it with `torchkiln runs stop --host …`."
                raise InputError(f"a run of this folder is still writing its files on {self.host.name}.", fix)
            if self.state == "lost":
                progress.warn("the run was killed, as by a restart of the machine. The same command starts it again.")
            # So that a run whose result is in a bucket waits for this download too.
            script = f'cd "$1" && while true >{JOB}/attached; timeout 5 cat; [ $? = 124 ]; do :; done'
            with self.host.start(script, self.path, stdin=subprocess.PIPE):
                to = self.workspace.pull(restores=restores)
            progress.note(f"the result is in {to}" if to else "there is nothing new to bring home")
            self._release()
            status = _KILLED if self.status is None else self.status
            write_text(receipt, f"{self.name} {status}")
        return status

    def _release(self) -> None:
        """Lets the machine power off, and shows whether it does."""
        answer = b""
        with suppress(ConnectionLostError), self.host.start(_RELEASE, self.path) as process:
            answer = process.stdout.readline().strip()  # type: ignore[union-attr]
            (limit := threading.Timer(_SECONDS_TO_POWER_OFF, process.kill)).start()  # a machine that is off is silent
            try:
                self._show(process)
            finally:
                limit.cancel()
        if not answer:
            cause = f"the result is at home, but {self.host.name} could not be told so, and may still be on."
            raise BuilderError(cause, "run the same command again.")
        self.state, self.has_waited = "none", answer == b"yes"

    def enter(self, command: Sequence[str], variables: Mapping[str, str] | None = None) -> int:
        """Runs a short command in the job's environment, and shows its output."""
        script = f'cd "$1" && shift && eval "$(cat)" && exec sh {ENTER} "$@"'
        status, output = self.host.call(script, self.path, *command, stdin=_exports(variables or {}))
        sys.stdout.buffer.write(output)
        return status


def _exports(variables: Mapping[str, str]) -> bytes:
    return os.fsencode("".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()))


def _wants_to_stop() -> bool:
    if not sys.stdin.isatty():
        return False
    progress.note("\nStop the run, after it has saved? Otherwise it goes on without you. [y/N]")
    try:
        return sys.stdin.readline().strip().lower() in ("y", "yes", "s", "stop")
    except KeyboardInterrupt:
        return False
