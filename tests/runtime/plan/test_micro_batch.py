"""The search for a micro-batch, against a model of memory that stands in for a GPU."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.plan import Measurements, MicroBatchConfig, Probe, Workload, make_plan, next_probe
from kiln.settings import Settings
from kiln.system.machine import Gpu, Machine

TOTAL = 24 * 2**30
CPU = Machine(cpus=8, memory_bytes=TOTAL, shm_bytes=0)
GPU = replace(CPU, gpus=(Gpu(name="3090", uuid="a", capability=(8, 6), total_bytes=TOTAL, free_bytes=TOTAL),))
BUDGETS = {"conservative": (0.5, 0.8), "aggressive": (0.7, 0.9)}


def search(machine, batch, fraction_used, **asked):
    known = Measurements(workload=Workload(batch_size=batch))
    while load := next_probe(machine, Settings(**asked), known):
        assert load not in [probe.micro_batch for probe in known.probes]
        peak = int(fraction_used(load) * TOTAL) if fraction_used(load) < 0.95 or not machine.gpus else None
        known = replace(known, probes=(*known.probes, Probe(micro_batch=load, peak_bytes=peak)))
    return make_plan(machine, Settings(**asked), known).micro_batch, [probe.micro_batch for probe in known.probes]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.floats(0.01, 0.6), st.floats(1e-4, 0.1), st.floats(0, 0.15), st.integers(1, 4096), st.sampled_from(list(BUDGETS))
)
def test_the_micro_batch_fills_the_budget_or_is_the_whole_batch(fixed, each, floor, batch, memory):
    def fraction_used(load):
        """With few samples, the optimizer's step is the peak."""
        return fixed + max(floor, each * load.samples)

    load, _ = search(GPU, batch, fraction_used, memory=memory)
    low, high = BUDGETS[memory]
    assert fraction_used(load) <= high + 1e-9
    assert load.samples == batch or fraction_used(load) >= low - 1e-9
    assert not load.checkpointing


@pytest.mark.parametrize("machine", [GPU, CPU])
def test_checkpointing_comes_on_when_one_sample_does_not_fit(machine):
    def fraction_used(load):
        return 0.3 + load.samples * (0.11 if load.checkpointing else 0.7)

    assert search(machine, 32, fraction_used)[0] == MicroBatchConfig(4, checkpointing=True)
    assert search(machine, 32, fraction_used, gradient_checkpointing=False)[0] == MicroBatchConfig(1)


def test_a_cpu_is_never_asked_for_much_since_it_would_be_killed():
    load, probes = search(CPU, 512, lambda load: 0.205 + 0.01 * load.samples)
    assert (load, probes) == (MicroBatchConfig(59), [MicroBatchConfig(2), MicroBatchConfig(3)])
