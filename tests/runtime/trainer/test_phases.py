"""Every long phase is shown, and a stop signal is answered in it."""

import io
import json
import re
import signal
import subprocess
import sys
import time
from contextlib import redirect_stderr
from dataclasses import replace

import pytest

from kiln.console import SHOWN_AFTER, phase
from kiln.settings import Settings
from kiln.signals import Stopped, StopSignal
from kiln.trainer.fit import fit
from tests.runtime.toy import Toy
from tests.runtime.training import CPU, environment, read_json, run_train


def wait_for(text, shown):
    deadline = time.monotonic() + 30
    while text not in shown.getvalue():
        assert time.monotonic() < deadline, shown.getvalue()
        time.sleep(0.01)


def test_the_innermost_long_phase_is_shown_with_its_count(monkeypatch):
    monkeypatch.setenv(SHOWN_AFTER, "0.5")
    monkeypatch.setattr("kiln.console._SECONDS_BETWEEN_LINES", 0.3)
    with redirect_stderr(io.StringIO()) as shown, phase("outer"):
        with phase("inner", "rows", 2000) as inner:
            inner.done = 1500
            wait_for("inner", shown)
        assert re.match(r"inner: 1,500 of 2,000 rows, \d+ s so far\n", shown.getvalue())
        wait_for("outer: ", shown)


@pytest.mark.parametrize(
    "variables", [{SHOWN_AFTER: "inf"}, {SHOWN_AFTER: "30"}, {SHOWN_AFTER: "0", "LOCAL_RANK": "1"}]
)
def test_a_short_phase_and_another_ranks_are_silent(monkeypatch, capsys, variables):
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    with phase("quiet"):
        time.sleep(0.05)
    assert capsys.readouterr() == ("", "")


@pytest.mark.ci
def test_phases_go_to_standard_error_beside_one_json_document(tmp_path):
    result = run_train("--max-steps", 1, "--json", cwd=tmp_path, **{SHOWN_AFTER: "0"})
    assert json.loads(result.stdout)["status"] == "done"
    assert re.search(r"^loading the libraries and the data: \d+ s so far$", result.stderr, re.MULTILINE)


def answers(self, model):
    return {"question": "answer"}


@pytest.mark.parametrize(
    ("method", "call", "steps"),
    [("sample_answers", 1, 0), ("loss", 1, 0), ("sample_answers", 2, 4), ("save_model", 1, 4)],
    ids=["first answers", "first step", "last answers", "saving"],
)
def test_a_signal_ends_a_long_phase_and_loses_nothing(tmp_path, monkeypatch, method, call, steps):
    monkeypatch.setattr("kiln.signals._GRACE_SECONDS", 0.05)
    talking, calls = type("Talking", (Toy,), {"sample_answers": answers, "sanity_val_steps": 0}), []

    def stuck(self, *arguments):
        calls.append(method)
        if len(calls) == call:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(30)
            pytest.fail("the signal was not answered")
        return getattr(talking, method)(self, *arguments)

    settings = Settings(out=tmp_path / "run", max_steps=4, micro_batch_size=4, compile=False)
    with pytest.raises(Stopped), StopSignal().listening() as stop:
        fit(type("Stuck", (talking,), {method: stuck})(), settings, CPU, stop=stop)
    stopped = read_json(settings.out / "summary.json")
    assert (stopped["status"], stopped["steps"]) == ("stopped", steps)
    assert '"lost_steps": 0' in (settings.out / "events.jsonl").read_text()

    resumed, whole = fit(talking(), settings, CPU), fit(talking(), replace(settings, out=tmp_path / "whole"), CPU)
    assert resumed["answers"] == whole["answers"]
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("run", "whole")}) == 1


def test_a_stopped_command_does_not_wait_for_a_librarys_threads():
    program = """
import concurrent.futures, time, typer
from kiln.cli import run_to_exit
from kiln.signals import Stopped

app = typer.Typer()

@app.command()
def download():
    concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 600)
    raise Stopped(15)

run_to_exit(app, "download")
"""
    result = subprocess.run([sys.executable, "-c", program], env=environment(), capture_output=True, timeout=50)
    assert (result.returncode, result.stderr) == (143, b"stopped by SIGTERM\n")
