"""Runs pytest's `gpu` tests on the emulator, where the machine has no GPU.

A process is on an emulated machine from its start or not at all. So each such test is handed to a second pytest, which
stays alive for the next one, and its reports are handed back. The other tests of the run never see a GPU.
The marker's keywords choose the machine: `@pytest.mark.gpu(count=2, mib=2000)`.
"""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection

import pytest

from tests.emulator.machine import CannotEmulate, Machine, build, is_emulated

_CONNECTION = "CUDA_EMU_PYTEST_CONNECTION"


def pytest_configure(config):
    if descriptor := os.environ.pop(_CONNECTION, None):
        config.pluginmanager.register(_Worker(Connection(int(descriptor)), config))
    else:
        config.pluginmanager.register(_Forwarder())


@cache
def _has_gpu():
    # torch is asked, not the runtime's probe: a probe that misses a GPU must fail the tests, not hide the GPU.
    import torch

    return is_emulated() or torch.cuda.device_count() > 0


def _machine_for(item):
    """None if the test runs in this process."""
    markers = list(item.iter_markers("gpu")) if item else []
    if not markers or _has_gpu():
        return None
    return Machine(**{name: value for marker in reversed(markers) for name, value in marker.kwargs.items()})


def _name_of(item):
    """xdist adds a test's group to its id."""
    return f"{item.parent.nodeid}::{item.name}"


class _Forwarder:
    def __init__(self):
        self._workers = {}

    def pytest_collection_finish(self, session):
        """So that compiling counts against no test's timeout."""
        if not session.config.option.collectonly and any(map(_machine_for, session.items)):
            with suppress(CannotEmulate):  # each test reports it
                build()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if not (machine := _machine_for(item)):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        call = pytest.CallInfo.from_call(lambda: self._run(machine, item, nextitem), "call", reraise=KeyboardInterrupt)
        for report in [pytest.TestReport.from_item_and_call(item, call)] if call.excinfo else call.result:
            report.nodeid = item.nodeid
            item.ihook.pytest_runtest_logreport(report=report)
        # The previous test left the fixtures that it shares with this one, and the next test may not share them.
        item.session._setupstate.teardown_exact(nextitem)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _run(self, machine, item, nextitem):
        if not shutil.which("g++") and not os.environ.get("CI"):
            pytest.skip("needs an NVIDIA GPU, or g++ to compile the emulator")
        if machine not in self._workers:
            files = {each.path for each in item.session.items if _machine_for(each) == machine}
            self._workers[machine] = _WorkerProcess(machine, sorted(files), item.config)
        following = _name_of(nextitem) if _machine_for(nextitem) == machine else None
        try:
            reports = self._workers[machine].run(_name_of(item), following)
        except BaseException:  # it has crashed, or the test has timed out
            self._workers.pop(machine).close(patience=0)
            raise
        return [item.config.hook.pytest_report_from_serializable(config=item.config, data=data) for data in reports]

    def pytest_sessionfinish(self):
        for worker in self._workers.values():
            worker.close(patience=30)


class _WorkerProcess:
    def __init__(self, machine, files, config):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        self._connection, other_end = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile("a+")  # noqa: SIM115  (closed with the process)
        options = [f"--tb={config.option.tbstyle}", f"--verbosity={config.option.verbose}", "-pno:cacheprovider"]
        with other_end:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "pytest", f"--rootdir={config.rootpath}", *options, *files],
                env=environment | machine.variables() | {_CONNECTION: str(other_end.fileno())},
                cwd=config.invocation_params.dir,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[other_end.fileno()],
                start_new_session=True,
            )

    def run(self, name, following):
        with suppress(EOFError, ConnectionError):
            self._connection.send((name, following))
            return self._connection.recv()
        status = self._process.wait()
        self._output.seek(0)
        return pytest.fail(f"pytest on the emulator ended with status {status}:\n{self._output.read()}", pytrace=False)

    def close(self, patience):
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._output.close()


class _Worker:
    """In the second pytest."""

    def __init__(self, connection, config):
        os.set_inheritable(connection.fileno(), False)
        self._connection, self._config = connection, config
        self._items, self._reports = {}, []

    def pytest_itemcollected(self, item):
        """Before any is deselected: the first pytest has chosen."""
        self._items[_name_of(item)] = item

    def pytest_runtest_logreport(self, report):
        self._reports.append(self._config.hook.pytest_report_to_serializable(config=self._config, report=report))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self):
        with suppress(EOFError):
            while True:
                name, following = self._connection.recv()
                self._config.hook.pytest_runtest_protocol(item=self._items[name], nextitem=self._items.get(following))
                self._connection.send(self._reports)
                self._reports.clear()
        return True
