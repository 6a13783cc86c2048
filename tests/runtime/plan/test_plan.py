from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.errors import MachineError
from kiln.migrations import current_plan
from kiln.plan import Measurements, Trial, Variant, Workload, make_plan, next_trial
from kiln.plan.data_loading import export_plan
from kiln.settings import Settings
from kiln.settings.declaration import DECLARATIONS
from kiln.system.machine import Gpu, Machine, omp_threads

GIB = 2**30
GPUS = [
    # name, capability, GiB → precision, TF32, can compile
    ("V100", (7, 0), 32, "fp16", False, False),
    ("T4", (7, 5), 16, "fp16", False, False),
    ("RTX 2080 Ti", (7, 5), 11, "fp16", False, False),
    ("A100", (8, 0), 40, "bf16", True, True),
    ("A800", (8, 0), 80, "bf16", True, True),
    ("RTX 3090", (8, 6), 24, "bf16", True, True),
    ("RTX 4090", (8, 9), 24, "bf16", True, True),
    ("L20", (8, 9), 48, "bf16", True, True),
    ("L40", (8, 9), 48, "bf16", True, True),
    ("H100", (9, 0), 80, "bf16", True, True),
    ("H800", (9, 0), 80, "bf16", True, True),
    ("H20", (9, 0), 96, "bf16", True, True),
    ("B200", (10, 0), 180, "bf16", True, True),
    ("RTX 5090", (12, 0), 32, "bf16", True, True),
]
RESNET = Workload(steps=10_000, batch_size=256, batch_bytes=256 * 3 * 224**2, parameters=25_000_000, convolutional=True)
CPU = Machine(cpus=8, memory_bytes=32 * GIB, shm_bytes=64 * 2**20)
BF16_CPU = replace(CPU, cpu_has_bf16=True)


def with_gpu(name="RTX 3090", capability=(8, 6), gib=24, free_gib=None):
    free = (free_gib or gib - 0.4) * GIB
    gpu = Gpu(name=name, uuid="GPU-0", capability=capability, total_bytes=gib * GIB, free_bytes=int(free))
    return replace(CPU, gpus=(gpu,))


def settle(machine, asked=None, workload=RESNET, clock=lambda variant: 0.05 if variant.compile else 0.1):
    """Calibration's loop, with `clock` standing in for trial steps. A string from it is a failure."""
    asked, known = asked or Settings(), Measurements(workload=workload)
    while variant := next_trial(machine, asked, known):
        result = clock(variant)
        trial = Trial(variant=variant, **{"failure" if isinstance(result, str) else "step_seconds": result})
        known = replace(known, trials=(*known.trials, trial))
    return make_plan(machine, asked, known), [trial.variant for trial in known.trials]


@pytest.mark.parametrize(("name", "capability", "gib", "precision", "tf32", "compiles"), GPUS)
def test_every_gpu(name, capability, gib, precision, tf32, compiles):
    plan, _ = settle(with_gpu(name, capability, gib))
    assert {name: choice.value for name, choice in plan.choices().items()} == {
        "device": "cuda:0",
        "precision": precision,
        "tf32": tf32,
        "cudnn_autotune": True,
        "channels_last": True,
        "fused_optimizer": True,
        "compile": compiles,
        "compile_mode": "default",
        "cuda_graphs": False,
        "data_on_device": False,
        "packing": False,
        "micro_batch_size": 256,
        "keep_memory": False,
        "readers": "threads",
        "pixel_cache": False,
        "gradient_checkpointing": False,
        "shared_memory": False,
        "memory_fraction": 0.95,
        "allocator": "expandable_segments:True",
        "threads": 1,
        "workers": 6,
        "prefetch": 4,
        "pin_memory": True,
        "deterministic": False,
    }
    assert name in plan.device.reason
    assert "{}.{}".format(*capability) in plan.precision.reason
    assert not any(choice.warn for choice in plan.choices().values())


def test_a_gpu_without_tensor_cores_keeps_fp32_and_the_contiguous_format():
    plan, _ = settle(with_gpu("P100", (6, 0), 16))
    assert plan.variant == Variant("fp32", channels_last=False)


def test_every_choice_has_a_flag_that_overrides_it():
    asked = {
        "device": "cuda:1",
        "precision": "fp32",
        "tf32": False,
        "cudnn_autotune": False,
        "channels_last": False,
        "fused_optimizer": False,
        "compile": False,
        "compile_mode": "default",
        "cuda_graphs": False,
        "data_on_device": False,
        "packing": False,
        "micro_batch_size": 7,
        "keep_memory": False,
        "readers": "processes",
        "pixel_cache": False,
        "gradient_checkpointing": True,
        "shared_memory": False,
        "memory_fraction": 0.3,
        "allocator": "default",
        "threads": 3,
        "workers": 2,
        "prefetch": 9,
        "pin_memory": False,
        "deterministic": True,
    }
    plan, tried = settle(replace(CPU, gpus=with_gpu().gpus * 2), Settings(**asked))
    assert {name: choice.value for name, choice in plan.choices().items()} == asked
    assert set(asked) <= set(DECLARATIONS)
    assert tried == []


@pytest.mark.parametrize(("variable", "threads"), [("3", 3), (" 12,1", 12), ("0", 8), ("", 8), ("many", 8)])
def test_a_valid_omp_num_threads_is_followed(monkeypatch, variable, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert settle(replace(CPU, omp_threads=omp_threads()))[0].threads.value == threads


def test_the_cpu_can_be_asked_for_beside_a_gpu():
    plan, _ = settle(with_gpu(), Settings(device="cpu"))
    assert (plan.device.value, plan.precision.value, plan.threads.value) == ("cpu", "fp32", 8)
    assert not any([plan.tf32.value, plan.pin_memory.value, plan.memory_fraction.value, plan.cudnn_autotune.value])


@pytest.mark.parametrize(("machine", "device"), [(CPU, "cuda"), (with_gpu(), "cuda:1")])
def test_a_missing_gpu_is_never_the_cpu(machine, device):
    with pytest.raises(MachineError, match=device):
        settle(machine, Settings(device=device))


@pytest.mark.parametrize(
    ("machine", "name", "why"),
    [
        (CPU, "tf32", "GPU"),
        (with_gpu("T4", (7, 5)), "tf32", "7.5"),
        (with_gpu("T4", (7, 5)), "compile", "Triton"),
        (replace(with_gpu(), has_compiler=False), "compile", "C++"),
    ],
)
def test_what_cannot_be_had_is_off_with_a_warning(machine, name, why):
    choice = settle(machine, Settings(**{name: True}))[0].choices()[name]
    assert (choice.value, choice.warn) == (False, True)
    assert why in choice.reason


def test_emulated_bf16_is_obeyed_with_a_warning():
    choice = settle(with_gpu("T4", (7, 5)), Settings(precision="bf16"))[0].precision
    assert (choice.value, choice.warn) == ("bf16", True)


def test_a_shared_gpu_leaves_the_others_their_memory():
    assert settle(with_gpu(gib=24, free_gib=12.75))[0].memory_fraction.value == 0.5


@pytest.mark.parametrize(("cpus", "workers"), [(0.5, 1), (2.5, 1), (4, 3), (8, 6), (192, 16)])
def test_workers_follow_the_quota(cpus, workers):
    assert settle(replace(with_gpu(), cpus=cpus))[0].workers.value == workers


def test_prefetch_fits_the_memory():
    assert settle(replace(with_gpu(), memory_bytes=GIB))[0].prefetch.value == 2


def test_a_short_run_is_not_calibrated():
    plan, tried = settle(BF16_CPU, workload=replace(RESNET, steps=50))
    assert (tried, plan.variant) == ([], Variant("bf16", channels_last=True))


def test_a_quick_run_gets_one_trial_and_no_compiling():
    plan, tried = settle(with_gpu(), clock=lambda variant: 0.002)
    assert len(tried) == 1
    assert (plan.compile.value, plan.compile.reason) == (
        False,
        "compiling would take about 10 s, to save about 5 s of the run's 20 s",
    )


@pytest.mark.parametrize(
    "fastest",
    [Variant("bf16", True, True), Variant("bf16", True), Variant("fp32", True), Variant("fp32", False, True)],
)
def test_the_fastest_trial_is_kept(fastest):
    def clock(variant):
        return 1 + sum(getattr(variant, name) != getattr(fastest, name) for name in vars(fastest))

    assert settle(BF16_CPU, clock=clock)[0].variant == fastest


@pytest.mark.parametrize("asked", [None, True])
def test_a_failed_compilation_falls_back_with_a_warning(asked):
    plan, _ = settle(with_gpu(), Settings(compile=asked), clock=lambda variant: "no ptxas" if variant.compile else 1)
    assert (plan.compile.value, plan.compile.warn) == (False, True)
    assert "no ptxas" in plan.compile.reason


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    model=st.sampled_from([None, *GPUS]),
    free_gib=st.floats(1, 11),
    seconds=st.lists(st.floats(1e-4, 10), min_size=12, max_size=12),
)
def test_a_deterministic_plan_ignores_timings_and_free_memory(model, free_gib, seconds):
    idle, busy = (with_gpu(*model[:3]), with_gpu(*model[:3], free_gib)) if model else (BF16_CPU, BF16_CPU)
    variants = [Variant(p, layout, c) for p in ("bf16", "fp16", "fp32") for layout in (0, 1) for c in (0, 1)]
    trials = tuple(Trial(variant=variant, step_seconds=s) for variant, s in zip(variants, seconds, strict=True))
    asked = Settings(deterministic=True)
    plan, tried = settle(idle, asked)
    assert make_plan(busy, asked, Measurements(workload=RESNET, trials=trials)) == plan
    assert (tried, plan.cudnn_autotune.value) == ([], False)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.sampled_from([CPU, BF16_CPU, with_gpu()]), st.integers(1, 10**6), st.data())
def test_calibration_ends_and_compiles_only_what_it_tried(machine, steps, data):
    asked = Settings(compile=data.draw(st.sampled_from([None, True, False])))
    plan, tried = settle(machine, asked, replace(RESNET, steps=steps), lambda _: data.draw(st.floats(1e-3, 2)))
    assert len(tried) == len(set(tried)) <= 4
    assert not plan.compile.value or plan.variant == tried[-1]


def test_the_allocator_is_exported_under_both_names():
    environ = {}
    export_plan(settle(with_gpu(), Settings(deterministic=True))[0], with_gpu(), environ)
    assert environ == {
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "PYTORCH_ALLOC_CONF": "expandable_segments:True",
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "TRITON_DEFAULT_FP_FUSION": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "8",
    }
    export_plan(settle(with_gpu(), Settings(allocator="default"))[0], with_gpu(), environ)
    assert not [name for name in environ if "ALLOC" in name]


@pytest.mark.parametrize(("megabytes", "used"), [(64, False), (8192, True)])
def test_worker_processes_use_shared_memory_only_if_their_batches_fit(megabytes, used):
    known = Measurements(workload=Workload(batch_bytes=38 * 2**20, read_in_processes=True))
    assert make_plan(replace(CPU, shm_bytes=megabytes * 2**20), Settings(), known).shared_memory.value == used


def test_gradient_checkpointing_on_a_cpu_gives_freed_memory_back():
    machine = Machine(cpus=2, memory_bytes=8 * GIB, shm_bytes=0)
    plans = [make_plan(machine, Settings(gradient_checkpointing=asked), Measurements()) for asked in (None, True)]
    assert [plan.keep_memory.value for plan in plans] == [True, False]


def test_a_value_that_the_user_gave_is_not_auto_whatever_its_reason_says():
    plan = make_plan(Machine(cpus=1, memory_bytes=2**30, shm_bytes=0), Settings(precision="bf16"), Measurements())
    assert "emulates" in plan.precision.reason
    assert (plan.precision.is_auto, plan.threads.is_auto) == (False, True)


def test_a_plan_that_was_stored_without_applies_hides_the_same_rows():
    rows = make_plan(Machine(cpus=1, memory_bytes=2**30, shm_bytes=0), Settings(), Measurements()).to_json()
    assert (rows["tf32"]["applies"], rows["precision"]["applies"]) == (False, True)
    stored = {name: {key: row[key] for key in ("value", "reason", "flag")} for name, row in rows.items()}
    assert current_plan(stored) == rows
