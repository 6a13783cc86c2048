"""The real child process, with a stand-in for torch on a vGPU profile."""

import pytest

from kiln.errors import InputError
from kiln.plan import Measurements, make_plan
from kiln.settings import Settings, resolve_settings
from kiln.system import isolation
from kiln.system.checks import gpu as cached_results
from kiln.system.checks.gpu import check_gpus
from kiln.trainer.session import check_allocator
from tests.runtime.system.checks.support import gpu, machine

STAND_IN_TORCH = """
import os
from types import SimpleNamespace as Space
options = os.environ["PYTORCH_CUDA_ALLOC_CONF"]
def ones(size, device):
    if "expandable" in options and device == "cuda:1":
        raise RuntimeError("CUDA driver error: operation not supported")
    return Space(sum=lambda: Space(item=lambda: size))
"""


@pytest.fixture
def choose(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(STAND_IN_TORCH)
    monkeypatch.syspath_prepend(tmp_path)

    def choose(**asked):
        settings = Settings(**asked)
        tried = check_allocator(machine(gpus=(gpu(), gpu())), settings)
        return make_plan(tried, settings, Measurements()).allocator

    return choose


def test_expandable_segments_are_the_default_only_where_they_work(choose):
    assert choose(device="cuda:0").value == "expandable_segments:True"
    choice = choose(device="cuda:1")
    assert choice.value == "default"
    assert "operation not supported" in choice.reason


def test_options_that_were_asked_for_and_fail_are_an_error(choose):
    with pytest.raises(InputError, match=r"(?s)operation not supported.*--allocator default"):
        choose(device="cuda:1", allocator="expandable_segments:True")


@pytest.mark.parametrize("options", ["foo:bar", "backend:native,foo:1", "backend:"])
def test_unknown_options_are_refused(options):
    with pytest.raises(InputError, match="--allocator cannot be"):
        resolve_settings({"allocator": options}, {})


def test_torchs_own_forms_are_taken():
    options = "roundup_power2_divisions:[256:1,>:8], garbage_collection_threshold:0.6"
    assert resolve_settings({"allocator": options}, {}).allocator == options


@pytest.mark.parametrize(("device", "children"), [(0, 1), (1, 3)])
def test_a_start_check_that_passed_with_expandable_segments_spares_their_trial(choose, monkeypatch, device, children):
    calls, call = [], isolation.call

    def with_a_stand_in_pass(function, *arguments, variables=None, **options):
        calls.append(function)
        if "forward_backward" not in function:
            return call(function, *arguments, **options)
        fails = arguments[0] == ["cuda:1"] and variables
        return {"cuda": None, "outcomes": [{"error": "operation not supported"} if fails else {"difference": 0}]}

    monkeypatch.setattr(isolation, "call", with_a_stand_in_pass)
    monkeypatch.setenv(cached_results.VARIABLE, "")
    assert [finding.level for finding in check_gpus(machine(gpus=(gpu(), gpu())), [device])] == ["ok"]
    assert (choose(device=f"cuda:{device}").value == "default", len(calls)) == (bool(device), children)
