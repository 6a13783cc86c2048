"""The one job of a project's folder on a machine: started detached, followed, stopped, and brought home."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torchkiln import progress
from torchkiln.clients.store import Store
from torchkiln.files import sha256_json
from torchkiln.remote.ssh import ConnectionLostError, Host, Machine, probe
from torchkiln.remote.transfer import STATE, Folder, Workspace

JOB = f"{STATE}/job"
"""The runtime writes `log-at` and `status` there, and reads `attached` and `home`."""
ENTER = f"{STATE}/enter"
"""A script that runs its arguments in the job's environment."""
_ALIVE = f"""alive() {{ grep -qs torchkiln-job "/proc/$(cat {JOB}/pid 2>/dev/null || echo 0)/cmdline"; }}\n"""
_STATE = f"""{_ALIVE}
umask 077
mkdir -p "$1/{STATE}" && cd "$1"
[ -s {STATE}/id ] || cat /proc/sys/kernel/random/uuid >{STATE}/id
state=none
[ ! -e {JOB}/pid ] || state=lost
if alive; then state=running; fi
[ ! -s {JOB}/status ] || state=ended
[ ! -e {JOB}/home ] || state=none
echo "$(cat {STATE}/id) $state $(cat {JOB}/key 2>/dev/null || echo -)"
"""
_WRAPPER = f"""
echo $$ >{JOB}/pid
. {JOB}/variables && rm {JOB}/variables
sh {ENTER} "$@" &
echo $! >{JOB}/child
wait $!
status=$?
[ -s {JOB}/status ] || echo $status >{JOB}/status
"""
_START = f"""
cd "$1" && rm -rf {JOB} && (umask 077 && mkdir {JOB} && cat >{JOB}/variables)
echo "$2" >{JOB}/key
[ ! -e {STATE}/git-state ] || mv {STATE}/git-state {JOB}/
shift 2
: >{JOB}/attached
setsid sh -c {shlex.quote(_WRAPPER)} torchkiln-job "$@" </dev/null >{JOB}/output 2>&1 &
until [ -s {JOB}/child ] || ! kill -0 $! 2>/dev/null; do sleep 0.02; done
"""
_FOLLOW = f"""{_ALIVE}
cd "$1" || exit
shown=$2
while :; do
    is_over=yes
    [ ! -s {JOB}/status ] && alive && is_over=''
    if [ -s {JOB}/log-at ]; then
        {{ read -r start && IFS= read -r log; }} <{JOB}/log-at
        more=$(($(wc -c <"$log" 2>/dev/null || echo 0) - start - shown))
        if [ $more -gt 0 ]; then
            tail -c +$((start + shown + 1)) -- "$log" 2>/dev/null | head -c $more || exit
            shown=$((shown + more))
        fi
    fi
    [ -z "$is_over" ] || break
    [ "$(cut -d ' ' -f 4 /proc/$$/stat)" = $PPID ] || exit  # the connection is gone
    : >{JOB}/attached
    sleep 0.2
done
cat {JOB}/output >&2
"""
_RECONNECT_SECONDS = (1, 2, 5, 10, 30)

State = Literal["none", "running", "ended", "lost"]
"""`ended` until its result is home. `lost` if it was killed, as when the machine restarts."""


@dataclass
class Job:
    host: Host
    machine: Machine
    workspace: Workspace
    project_key: str
    state: State
    command_key: str

    @classmethod
    def open(cls, host: Host, root: Path, store: Store) -> "Job":
        machine = probe(host)
        # Of this computer too, since a team may share one account there. A Mac's host name changes with its network.
        if not (own := store.folder("hosts") / "id").exists():
            own.write_text(os.urandom(8).hex())
        key = sha256_json([own.read_text(), str(root)])[:8]
        there = Folder(host, f"{machine.base}/projects/{key}/{root.name or 'root'}", "rsync" in machine.programs)
        identity, state, command_key = host.run("make its folder", _STATE, there.path).decode().split()
        workspace = Workspace(root, there, store.folder("hosts") / f"{sha256_json(identity)[:16]}.json")
        states: dict[str, State] = {"running": "running", "ended": "ended", "lost": "lost"}
        return cls(host, machine, workspace, key, states.get(state, "none"), command_key)

    @property
    def path(self) -> str:
        return self.workspace.there.path

    def use_environment(self, enter: str) -> None:
        self.host.run("note the environment", f'cat >"$1/{ENTER}"', self.path, stdin=os.fsencode(enter))

    def start(self, key: str, command: Sequence[str], variables: Mapping[str, str], git: bytes | None) -> None:
        """The variables go through a file that the job removes, and never through a command line."""
        if git:
            self.host.run("take the diff", f'umask 077\ncat >"$1/{STATE}/git-state"', self.path, stdin=git)
        own = {"TORCHKILN_JOB": JOB, **({"TORCHKILN_GIT_STATE": f"{JOB}/git-state"} if git else {}), **variables}
        self.host.run("start the run", _START, self.path, key, *command, stdin=_exports(own))
        self.state = "running"

    def follow(self) -> bool:
        """Shows the log until the job ends. Returns False if the user has detached."""
        shown, pauses = 0, list(_RECONNECT_SECONDS)
        while True:
            try:
                with self.host.start(_FOLLOW, self.path, shown) as process:
                    pauses = list(_RECONNECT_SECONDS)
                    while chunk := process.stdout.read1():  # type: ignore[union-attr]
                        shown += sys.stdout.buffer.write(chunk)
                        sys.stdout.flush()
                return True
            except ConnectionLostError:
                if not pauses:
                    raise
                progress.note(f"the connection was lost, and the run goes on; trying again in {pauses[0]} s")
                time.sleep(pauses.pop(0))
            except KeyboardInterrupt:
                if not _wants_to_stop():
                    return False
                self.stop()

    def stop(self) -> None:
        """It saves a checkpoint first."""
        self.host.run("stop the run", f'{_ALIVE}cd "$1"\nif alive; then kill "$(cat {JOB}/child)"; fi', self.path)

    def bring_home(self) -> int:
        """Returns the exit status. Only then may the machine power off."""
        script = f'cd "$1"\ncat {JOB}/status 2>/dev/null || echo 137'
        status = int(self.host.run("tell the run's status", script, self.path))
        # So that a run whose result is in a bucket waits for this download too.
        with self.host.start(
            f'cd "$1" && while : >{JOB}/attached && timeout 5 cat; [ $? = 124 ]; do :; done',
            self.path,
            stdin=subprocess.PIPE,
        ):
            to = self.workspace.pull()
        if to:
            progress.note(f"the result is in {to}")
        with suppress(ConnectionLostError):  # it may be off before it answers
            self.host.run("note that the result is home", f': >"$1/{JOB}/home"', self.path)
        self.state = "none"
        return status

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
