"""Starts `python -m kiln` by forking a process that has imported torch and scikit-learn.

That saves each start about five seconds. The child is a real process, with its own session, environment, folder and
streams. Libraries that read variables on import (Transformers, the hub) are left to it. multiprocessing's fork server
would not do: the loader's workers use multiprocessing too, and its children skip the interpreter's shutdown.
"""

import ctypes
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from functools import cache

KILN = [sys.executable, "-m", "kiln"]
_READ_ON_IMPORT = ("PYTHON", "LD_", "TORCH", "MKL_")
_servers = {}


def can_fork(command, variables):
    """`variables` are those that the test adds. On a GPU, every start is a real one."""
    is_plain = command[: len(KILN)] == KILN and not any(name.startswith(_READ_ON_IMPORT) for name in variables)
    return is_plain and not _has_driver()


@cache
def _has_driver():
    """Torch looks for the library. Device files differ: WSL has /dev/dxg, and a Jetson has others."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


class Forked:
    """The part of Popen that the tests use. The streams are files."""

    def __init__(self, command, *, cwd, env, stdin, stdout, stderr):
        self.args, self.returncode = command, None
        self._line, other_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        request = json.dumps([command[len(KILN) :], str(cwd), env]).encode()
        with other_end:
            socket.send_fds(_server_for(env), [request], [file.fileno() for file in (other_end, stdin, stdout, stderr)])
        self.pid = int(self._line.recv(32))

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._line], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._line:
                self.returncode = int(self._line.recv(32))
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run(command, *, cwd, env, input, timeout):
    """As subprocess.run, capturing text."""
    with ExitStack() as held:
        stdin, stdout, stderr = (held.enter_context(tempfile.TemporaryFile("a+")) for _ in range(3))
        stdin.write(input)
        stdin.seek(0)
        process = Forked(command, cwd=cwd, env=env, stdin=stdin, stdout=stdout, stderr=stderr)
        try:
            process.wait(timeout)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, process.returncode, stdout.read(), stderr.read())


def _server_for(env):
    threads = env.get("OMP_NUM_THREADS")  # OpenMP reads it on import
    if threads not in _servers:
        line, other_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with other_end:
            # It exits when this process does, and `line` closes.
            command = [sys.executable, "-P", __file__]
            _servers[threads] = line, subprocess.Popen(command, env=env, stdin=other_end, start_new_session=True)
    return _servers[threads][0]


def _serve():
    """Returns only in a child, with its request."""
    gc.disable()
    import sklearn.datasets
    import sklearn.metrics  # noqa: F401
    import torch._dynamo  # noqa: F401  (every optimizer imports it)
    import torchvision  # noqa: F401

    gc.freeze()
    gc.enable()
    requests = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, descriptors, *_ = socket.recv_fds(requests, 2**17, 4)
        if not request:
            os._exit(0)
        if not os.fork():
            requests.close()
            _fork_and_report(*descriptors)
            return json.loads(request)
        for descriptor in descriptors:
            os.close(descriptor)


def _fork_and_report(line, *streams):
    """Returns only in the child, which sends its id. Its parent sends the exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        with suppress(OSError):
            os.write(line, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.setsid()
    # A test runner in the background passes these on as ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.write(line, b"%d" % os.getpid())
    os.close(line)


if __name__ == "__main__":
    sys.argv[1:], folder, environ = _serve()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environ)
    tempfile.tempdir = None
    # Unseeded draws must differ between starts, as they really do.
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()
    sys.path.insert(0, os.getcwd())  # noqa: PTH109  (as -m does)
    runpy.run_module("kiln", run_name="__main__", alter_sys=True)
