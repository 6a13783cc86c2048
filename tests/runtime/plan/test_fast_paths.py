"""The rules for CUDA graphs, data on the device and compiling. A model of a GPU stands in for its measurements."""

from dataclasses import replace

import pytest

from kiln.plan import Measurements, MicroBatchConfig, Probe, Trial, Variant, make_plan, next_probe, next_trial
from kiln.plan.inputs import PackingFacts
from kiln.settings import Settings
from tests.runtime.plan.test_plan import CPU, GIB, RESNET, with_gpu

WORK = replace(RESNET, is_capturable=True, decodes_pictures=True, epochs=3, image_bytes=GIB, compiled_layers=50)
GPU = with_gpu()


def host_bound(variant):
    return (0.04 if variant.compile else 0.05) if variant.cuda_graphs else 0.1


def settle(machine=GPU, work=WORK, clock=host_bound, step_gib=4, known=None, **asked):
    settings, known = Settings(**asked), Measurements(workload=work, **known or {})
    while load := next_probe(machine, settings, known):
        peak = int(step_gib * GIB * load.samples / work.batch_size)
        known = replace(known, probes=(*known.probes, Probe(micro_batch=load, peak_bytes=peak)))
    while variant := next_trial(machine, settings, known):
        result = clock(variant)
        trial = Trial(variant=variant, **{"failure" if isinstance(result, str) else "step_seconds": result})
        known = replace(known, trials=(*known.trials, trial))
    return make_plan(machine, settings, known), [trial.variant for trial in known.trials]


def test_with_no_flags_a_gpu_gets_every_path():
    plan, tried = settle()
    assert plan.variant == tried[-1] == Variant("bf16", True, compile=True, cuda_graphs=True)
    assert (plan.data_on_device.value, plan.readers.is_provisional) == (True, True)
    assert not any(choice.warn for choice in plan.choices().values())


@pytest.mark.parametrize(
    ("case", "why"),
    [
        ({"clock": lambda variant: 0.125 if variant.cuda_graphs else 0.1}, "measured 0.80×"),
        ({"clock": lambda variant: "it differs" if variant.cuda_graphs else 0.1}, "it differs"),
        ({"work": replace(WORK, is_capturable=False)}, "capturable = True"),
        ({"work": replace(WORK, steps=50)}, "too few steps"),
        ({"machine": replace(GPU, ranks=2)}, "several ranks"),
        ({"machine": with_gpu("T4", (7, 5))}, "gradient scaler"),
        ({"machine": CPU}, "only a GPU"),
        ({"gradient_checkpointing": True}, "gradient checkpointing"),
        ({"fused_optimizer": False}, "fused optimizer"),
        ({"deterministic": True}, "--deterministic"),
        ({"step_gib": 9.5}, "memory of their own"),
        ({"known": {"cuda_graphs_failure": "an illegal access"}}, "an illegal access"),
    ],
)
def test_graphs_are_off_with_the_reason(case, why):
    choice = settle(**case)[0].cuda_graphs
    assert (choice.value, why in choice.reason) == (False, True), choice


def test_the_weights_are_not_counted_twice():
    assert settle(work=replace(WORK, resident_bytes=8 * GIB), step_gib=12)[0].cuda_graphs.value


def test_graphs_that_are_asked_for_need_no_gain_but_still_their_trial():
    short = replace(WORK, steps=5, is_capturable=False)
    plan, tried = settle(work=short, clock=lambda variant: 1, cuda_graphs=True, deterministic=True)
    assert (plan.cuda_graphs.value, tried) == (True, [plan.variant])
    choice = settle(work=short, clock=lambda variant: "it differs", cuda_graphs=True)[0].cuda_graphs
    assert (choice.value, choice.warn) == (False, True)


@pytest.mark.parametrize(("compiled", "chosen"), [(0.08, (False, True)), (0.02, (True, False))])
def test_where_compiled_code_cannot_be_captured_the_faster_of_the_two_is_taken(compiled, chosen):
    def clock(variant):
        return ("no capture" if variant.cuda_graphs else compiled) if variant.compile else host_bound(variant)

    plan, _ = settle(clock=clock)
    assert (plan.compile.value, plan.cuda_graphs.value) == chosen


@pytest.mark.parametrize(
    ("steps", "measured", "compiles"), [(2000, None, False), (3000, None, True), (2000, 10, True), (3000, 90, False)]
)
def test_compiling_is_tried_where_it_saves_more_than_it_takes(steps, measured, compiles):
    """With graphs these runs take 100 s and 150 s, and 50 layers are taken to compile in 30 s."""
    _, tried = settle(work=replace(WORK, steps=steps), known={"compile_seconds": measured})
    assert any(variant.compile for variant in tried) == compiles


def test_max_autotune_is_offered_for_a_long_run_and_turns_compiling_on():
    offers = ["--compile-mode" in settle(work=replace(WORK, steps=n))[0].compile_mode.reason for n in (10**4, 10**6)]
    assert offers == [False, True]
    plan, _ = settle(work=replace(WORK, steps=5), compile_mode="max-autotune")
    assert (plan.compile.value, plan.compile_mode.value) == (True, "max-autotune")
    assert settle(compile=False, compile_mode="max-autotune")[0].compile_mode.warn


@pytest.mark.parametrize(
    "case", [{}, {"micro_batch_size": 256}, {"known": {"earlier_micro_batch": MicroBatchConfig(256)}}]
)
@pytest.mark.parametrize(
    ("machine", "gib", "fits"), [(GPU, 15, True), (GPU, 16, False), (CPU, 11, True), (CPU, 13, False)]
)
def test_images_are_kept_if_they_fit_beside_the_step_and_never_shrink_it(case, machine, gib, fits):
    plan, _ = settle(machine, replace(WORK, image_bytes=gib * GIB), **case)
    assert (plan.data_on_device.value, plan.pixel_cache.value, plan.micro_batch) == (fits, True, MicroBatchConfig(256))


def test_a_micro_batch_that_was_given_stands_although_its_probe_is_over_the_budget():
    plan, _ = settle(step_gib=4000, micro_batch_size=256)
    assert (plan.micro_batch, plan.data_on_device.value, plan.cuda_graphs.value) == (
        MicroBatchConfig(256),
        False,
        False,
    )


def test_one_epoch_keeps_nothing_and_a_cpu_is_not_filled_on_request():
    assert not settle(work=replace(WORK, epochs=1))[0].data_on_device.value
    choice = settle(CPU, replace(WORK, image_bytes=20 * GIB), data_on_device=True)[0].data_on_device
    assert (choice.value, choice.warn) == (False, True)


@pytest.mark.parametrize(
    ("parameters", "steps", "tokens", "compiles"),
    [(7e9, 1000, 1, True), (7e9, 200, 1, False), (7e9, 200, 16000, True), (1e8, 1000, 8000, False)],
)
def test_a_sharded_language_model_is_compiled_if_its_run_is_surely_long(parameters, steps, tokens, compiles):
    flags = dict.fromkeys(("joins_documents", "has_full_logits"), False) | {"is_packed": True, "has_varlen": True}
    facts = PackingFacts(obstacle=None, longest_sample=512, mean_sample=tokens / WORK.batch_size, **flags)
    plan, tried = settle(work=replace(WORK, parameters=int(parameters), steps=steps, packing=facts), fsdp=True)
    assert (plan.compile.value, tried) == (compiles, [])


@pytest.mark.parametrize(("graphed_seconds", "is_on"), [(0.101, True), (0.11, False)])
def test_graphs_that_need_no_warm_up_need_no_second_copy_and_stay_unless_slower(graphed_seconds, is_on):
    work = replace(WORK, warms_up_once=True)
    plan, *_ = settle(work=work, step_gib=9.5, clock=lambda variant: graphed_seconds if variant.cuda_graphs else 0.1)
    assert plan.cuda_graphs.value == is_on, plan.cuda_graphs
