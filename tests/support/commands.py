"""Running `torchkiln` and `docker` as a user does."""

import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


@dataclass
class Result:
    status: int
    out: str
    err: str

    def ok(self):
        assert self.status == 0, self.out + self.err
        return self

    def json(self):
        return json.loads(self.ok().out)

    def refused(self, status, *words):
        """One message, with cause and fix and no traceback."""
        assert "Traceback" not in self.err + self.out, self.err + self.out
        # A warning may come first, with a fix of its own.
        _, *errors = re.split(r"^error: ", self.err, flags=re.MULTILINE)
        assert [error.count("\nfix:   ") for error in errors] == [1], self.err
        assert self.status == status, self.err
        for word in words:
            assert word in errors[0], self.err
        return self


def hear_ctrl_c():
    """As `preexec_fn`: a test runner in the background passes SIGINT on as ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def call(*command, env=None, stdin="", **options):
    done = subprocess.run(
        [str(word) for word in command],
        env=os.environ | (env or {}),
        input=stdin,
        capture_output=True,
        text=True,
        **options,
    )
    return Result(done.returncode, done.stdout, done.stderr)


def torchkiln(*arguments, cwd=CHECKOUT, **options):
    return call(sys.executable, CHECKOUT / "build.py", *arguments, cwd=cwd, **options)


def docker(*arguments, **options):
    return call("docker", *arguments, **options)


def inspect(image):
    return docker("image", "inspect", image).json()[0]
