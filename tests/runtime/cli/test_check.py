import json

import pytest

from tests.runtime.nvml_stub import Card, stub_environment
from tests.runtime.system.checks.support import KILN_CHECK, needs_no_gpu, run_python, write_manifest


def levels(result):
    return {finding["check"]: finding["level"] for finding in json.loads(result.stdout)["findings"]}


@needs_no_gpu
def test_the_document(tmp_path):
    result = run_python(*KILN_CHECK, "--json", cwd=tmp_path)
    document = json.loads(result.stdout)
    assert (result.returncode, document["ok"], list(document)) == (0, True, ["ok", "findings"])
    assert {tuple(finding) for finding in document["findings"]} == {("check", "level", "cause", "fix")}
    assert list(levels(result)) == ["gpu", "shared-memory", "cpu", "output"]
    assert not list(tmp_path.iterdir())


def test_an_incompatible_gpu_is_status_3_even_with_the_start_check_off(tmp_path):
    variables = {**stub_environment([Card("Tesla V100", (7, 0))]), "KILN_MANIFEST": write_manifest(tmp_path)}
    as_json = run_python(*KILN_CHECK, "--json", "--full", **variables, KILN_SKIP_CHECK="1")
    assert (as_json.returncode, json.loads(as_json.stdout)["ok"], levels(as_json)["fit"]) == (3, False, "error")
    assert "compile" not in levels(as_json)
    as_text = run_python(*KILN_CHECK, **variables)
    assert (as_text.returncode, as_text.stderr) == (3, "")
    assert "fix:   use torchkiln:2.10.0-cuda12.8-runtime.\n" in as_text.stdout


def test_an_unwritable_output_fails_only_when_it_was_named():
    named = run_python(*KILN_CHECK, "--json", "--out", "/proc/run", CUDA_VISIBLE_DEVICES="")
    assert (named.returncode, levels(named)["output"]) == (2, "error")
    default = run_python(*KILN_CHECK, "--json", cwd="/proc", CUDA_VISIBLE_DEVICES="")
    assert (default.returncode, levels(default)["output"]) == (0, "warning")


@pytest.mark.release
def test_the_full_check_really_runs_on_the_cpu():
    result = run_python(*KILN_CHECK, "--json", "--full", CUDA_VISIBLE_DEVICES="")
    trials = ["forward-backward", "compile", "loader", "transformers", "collective"]
    assert [levels(result)[trial] for trial in trials] == ["ok"] * len(trials), result.stdout
    assert result.returncode == 0
    paths = {row["path"]: row["result"] for row in json.loads(result.stdout)["fast_paths"]}
    assert [paths[name] for name in ("tf32", "data-on-device", "compile", "cuda-graphs")] == ["not used", *["ok"] * 3]
    assert "fast-paths" not in levels(result)
