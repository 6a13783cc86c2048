"""The ways in which a fast path fails its check. tests/runtime/cli/test_check.py has them pass."""

import torch

from kiln.system import isolation
from kiln.system.checks.full import FastPath, findings_of, table_of, try_fast_paths
from kiln.trainer import fast_paths
from tests.runtime.system.checks.support import machine


def test_a_kernel_that_computes_something_else_is_named_in_the_table(monkeypatch):
    fused = torch._fused_adamw_
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *given, **named: fused(*given, **named | {"maximize": True}))
    monkeypatch.setattr(fast_paths, "probe", lambda: machine(gpus=()))
    reply = fast_paths.run({"fused-optimizer": ["fused_optimizer"], "channels-last": ["channels_last"]})
    rows = [FastPath(**row) for row in reply["rows"]]
    assert [row.result for row in rows] == ["differs", "ok"]
    assert [finding.fix for finding in findings_of(rows)] == [
        "train with --fused-optimizer off, and file a bug with this table."
    ]
    assert "| fused-optimizer | differs |" in table_of("", rows)


def test_a_path_that_crashes_its_process_costs_only_its_own_row(monkeypatch):
    def call(function, paths, seconds):
        if "compile" in paths:
            raise isolation.ChildFailed("the process was killed by signal 11")
        return {"versions": "torch 2", "rows": [{"path": name, "result": "ok"} for name in paths]}

    monkeypatch.setattr(isolation, "call", call)
    environment, rows = try_fast_paths(machine(gpus=()))
    assert [row.path for row in rows if row.result != "ok"] == ["compile"]
    assert "torch 2; no GPU" in environment and len(rows) == 8
