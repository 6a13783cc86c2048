"""Starts the faulty task as a user would, and watches its folder."""

import hashlib
import json
import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.runtime.training import TRAIN, environment
from tests.support.forkserver import Forked, can_fork

TASK = Path(__file__).with_name("task.py")
PATIENCE = 400


def wait_until(condition, what, *, every=0.01):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(every)
    return found


def hear_signals():
    """A test runner in the background passes these on as ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Folder:
    def __init__(self, path):
        self.path = path

    def events(self, *names):
        found = []
        with suppress(FileNotFoundError):
            for line in (self.path / "events.jsonl").read_bytes().splitlines():
                with suppress(ValueError):  # it is being written
                    found.append(json.loads(line))
        return [event for event in found if not names or event["event"] in names]

    def steps(self):
        return [event["step"] for event in self.events("step")]

    def steps_since(self, moment):
        return sum(event["time"] > moment for event in self.events("step"))

    def summary(self):
        return json.loads((self.path / "summary.json").read_text())

    def last_checkpoint(self):
        return max((self.path / "checkpoints").glob("step-*"))

    def outcome(self):
        """All that must be equal, bit for bit, however often the run was interrupted."""
        files = [self.path / "model.safetensors", *sorted(self.last_checkpoint().glob("*.safetensors"))]
        curve = [
            (event["step"], event.get("loss"), event.get("metrics")) for event in self.events("step", "validation")
        ]
        # As hashes, since pytest takes minutes to show how two large byte strings differ.
        return [hashlib.sha256(path.read_bytes()).hexdigest() for path in files], curve


class Run(Folder):
    def __init__(self, cwd, name, *flags, **variables):
        super().__init__(cwd / name)
        self.cwd, self.variables = cwd, {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} | variables
        self.flags = ["--task", TASK, "--out", name, "--deterministic", *flags]

    @contextmanager
    def started(self, *flags, program=TRAIN, **variables):
        log = self.cwd / f"{self.path.name}-{time.time_ns()}.log"
        command, variables = [*program, *map(str, [*self.flags, *flags])], self.variables | variables
        with log.open("w") as output, Path(os.devnull).open() as nothing:
            options = {"cwd": self.cwd, "env": environment(**variables), "stdin": nothing}
            if can_fork(command, variables):
                process = ForkedProcess(command, stdout=output, stderr=output, **options)
            else:
                options |= {"start_new_session": True, "preexec_fn": hear_signals}
                process = NewProcess(command, stdout=output, stderr=output, **options)
        process.log, process.began, process.folder = log, time.time(), self
        try:
            yield process
        finally:
            process.signal_group(signal.SIGKILL)
            process.wait()
            wait_until(lambda: not _lives_on(process.pid), "the end of its children, which hold the folder's lock")

    def finish(self, *flags, status=0, **options):
        with self.started(*flags, **options) as process:
            return process.ends_with(status)


def _lives_on(group):
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            # The first thread is a zombie before the others have closed the files.
            if os.getpgid(process.pid) == group and (process.status() != "zombie" or process.num_threads() > 1):
                return True
    return False


class Watched:
    def wait_for_steps(self, count):
        began = time.time()
        self.wait_until(lambda: self.folder.steps_since(began) >= count, f"{count} steps")

    def wait_until(self, condition, what, **options):
        wait_until(lambda: condition() or self.poll() is not None, what, **options)
        assert self.poll() is None, f"it ended before {what}:\n{self.log.read_text()}"

    def ends_with(self, status):
        assert self.wait(PATIENCE) == status, self.log.read_text()
        return self.log.read_text()

    def signal_group(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def trainer(self):
        """It is a fork of its supervisor."""
        parent = psutil.Process(self.pid)
        return next(child.pid for child in parent.children() if child.cmdline() == parent.cmdline())

    def ranks(self):
        """The children of torchrun, which is its child; by rank."""
        found = {}
        for pid in children_of(self.pid, *children_of(self.pid)):
            variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
            found |= {int(variable[5:]): pid for variable in variables if variable.startswith(b"RANK=")}
        return found


class NewProcess(Watched, subprocess.Popen):
    pass


class ForkedProcess(Watched, Forked):
    pass


def children_of(*parents):
    listed = subprocess.run(["pgrep", "-P", ",".join(map(str, parents))], capture_output=True, text=True)
    return [int(pid) for pid in listed.stdout.split()]
