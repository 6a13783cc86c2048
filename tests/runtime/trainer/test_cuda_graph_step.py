"""What a CPU can prove of CUDA graphs. `tests/runtime/replay.py` stands in for capture and replay."""

import gc
import random
import signal
import weakref
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from kiln.data.loader import read_batch
from kiln.data.vision.dataset import ImageSource
from kiln.errors import CudaGraphsFailed
from kiln.observe.events import Noted, Warned
from kiln.plan import Measurements, MicroBatchConfig, Workload, make_plan
from kiln.settings import Settings
from kiln.signals import Stopped, StopSignal
from kiln.tasks import vision as image_task
from kiln.tasks.builtin import open_task
from kiln.tasks.objectives import on_device
from kiln.trainer import cuda_graphs, trials
from kiln.trainer.device import Device
from kiln.trainer.engine import Engine
from kiln.trainer.fit import fit
from kiln.trainer.schedule import make_schedule
from kiln.trainer.trials import StepRecorder, TrialSteps, open_stores, replay_obstacle, try_graph
from tests.faults.runs import Folder
from tests.runtime.builtin_tasks import KINDS, settings_for
from tests.runtime.replay import ReplayingCapture
from tests.runtime.toy import PlainDescent, Points, Toy, flat_weights, whole
from tests.runtime.training import CPU, Recorder, read_json, stopped_at

KNOWN = Measurements(workload=Workload(batch_size=8, convolutional=True))
PLAN = make_plan(CPU, Settings(), KNOWN)
GRAPHED = replace(PLAN.variant, cuda_graphs=True)


@pytest.fixture(autouse=True)
def replaying(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "capture_on", lambda device: ReplayingCapture())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tasks")


def steps_of(task, batch):
    return TrialSteps(task, task.build_model(), Device(PLAN), batch, max_grad_norm=1.0)


def first_batch(kind, folder):
    task, settings = open_task(settings_for(kind, folder))
    draws = make_schedule(task, settings).sampler.batch_indexes(0)
    if isinstance(task.train_set, ImageSource):
        assert open_stores(task, draws, Device(PLAN)) is None
    return task, read_batch(task.train_set, draws)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", KINDS)
def test_two_steps_of_each_built_in_task_are_the_same_operators(kind, precision, folder):
    task, batch = first_batch(kind, folder)
    assert task.capturable
    assert replay_obstacle(steps_of(task, batch), replace(GRAPHED, precision=precision)) is None


class Uncapturable(Toy):
    def __init__(self, spoil):
        super().__init__()
        self.spoil, self.calls = spoil, 0

    def loss(self, outputs, batch):
        self.calls += 1
        return super().loss(self.spoil(outputs, self.calls), batch)


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda outputs, calls: outputs * calls, "a Python value that is given to aten.mul"),
        (lambda outputs, calls: outputs * torch.tensor(float(calls)), "a Python value that is given to aten.lift"),
        (lambda outputs, calls: outputs.tanh() if calls % 2 else outputs, "different operators"),
        (lambda outputs, calls: outputs + 0 * outputs.sum().item(), "reads a value back"),
        (lambda outputs, calls: outputs if outputs.isfinite().all() else 0, "reads a value back"),
        (lambda outputs, calls: outputs + outputs[outputs > -1e9].sum(), "reads a value back"),
        (lambda outputs, calls: outputs + 0 * len(outputs.tolist()), "reads a value back"),
        (lambda outputs, calls: outputs + 0 * outputs.detach().numpy().size, "reads a value back"),
        (lambda outputs, calls: outputs * (random.random() < 2), "draws random numbers"),
        (lambda outputs, calls: outputs * (np.random.random() < 2), "draws random numbers"),
    ],
)
def test_a_python_scalar_or_a_read_back_in_the_step_is_found(spoil, said):
    task = Uncapturable(spoil)
    assert said in replay_obstacle(steps_of(task, whole(Points(8))), GRAPHED)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda step, rates: setattr(step, "_rates", rates),
        lambda step, rates: setattr(step, "_divisor", step._divisor.clone()),
    ],
    ids=["learning rate", "divisor"],
)
def test_the_trial_finds_a_value_that_the_graph_has_kept(monkeypatch, spoil):
    captured = cuda_graphs.CudaGraphStep._try_capture

    def with_stale_value(step, work, graph):
        own = step._rates, step._divisor
        spoil(step, [rate.clone() for rate in step._rates])
        captured(step, work, graph)
        step._rates, step._divisor = own

    steps = steps_of(Toy(stateful=True), whole(Points(8)))
    result = try_graph(steps, GRAPHED)
    assert (result.difference.loss, result.difference.weights, result.failure) == (0, 0, None)
    monkeypatch.setattr(cuda_graphs.CudaGraphStep, "_try_capture", with_stale_value)
    monkeypatch.setattr(trials, "replay_obstacle", lambda *given: None)
    assert "against the eager step" in try_graph(steps, GRAPHED).failure


@pytest.mark.parametrize(
    ("operator", "on_host", "said"),
    [
        ("_scaled_dot_product_efficient_attention", torch.tensor, None),
        ("tanh", torch.tensor, "a Python value"),
        ("tanh", torch.zeros, "a CPU tensor"),
        ("tanh", lambda _: torch.empty(0), None),
    ],
)
def test_beside_a_gpu_only_attentions_seed_may_be_on_the_host(operator, on_host, said):
    """The meta device stands in for the GPU, and the recorder is told what would have run."""
    recorder, there = StepRecorder(torch.device("meta")), torch.zeros(2, device="meta")
    recorder.graphs = [[[], []]]
    for number, recording in enumerate(recorder.graphs[0], start=1):
        seed, recorder.recording = on_host(number), recording
        recorder._note(getattr(torch.ops.aten, operator).default, [there], (there, seed))
        recorder._note(torch.ops.aten.detach.default, [seed], seed.detach())
    assert (said in recorder.obstacle()) if said else recorder.obstacle() is None


@pytest.mark.ci
@pytest.mark.parametrize("kind", KINDS)
def test_a_stopped_run_with_every_path_on_ends_as_one_that_was_never_captured(kind, folder, tmp_path, monkeypatch):
    asked = replace(
        settings_for(kind, folder), out=tmp_path / "run", cuda_graphs=True, keep_weights="last", micro_batch_size=4
    )
    for step in (2, 4):
        stopped_at(step, *open_task(asked))
    plan = fit(*open_task(asked), CPU)["plan"]
    assert (plan["cuda_graphs"]["value"], plan["data_on_device"]["value"]) == (True, kind in ("crop", "shift", "mixed"))
    monkeypatch.setattr(cuda_graphs, "capture_on", cuda_graphs.capture_on)
    fit(*open_task(replace(asked, out=tmp_path / "whole", data_on_device=False)), CPU)
    assert Folder(asked.out).outcome() == Folder(tmp_path / "whole").outcome()


@pytest.mark.parametrize("kind", ["text-classification", "decoder-classification"])
def test_padding_for_a_graph_changes_no_loss(kind, folder):
    task, batch = first_batch(kind, folder)
    model = task.build_model().eval()
    short = {name: tensor[:, :3] if tensor.ndim == 2 else tensor for name, tensor in batch.tensors.items()}
    assert task.pad_for_graph(short)["input_ids"].shape == (8, 8)
    for tensors in short, whole(task.val_set).tensors:
        both = [task.prepare(each) for each in (tensors, task.pad_for_graph(tensors))]
        torch.testing.assert_close(*(task.loss(task.forward(model, each), each) for each in both))


def test_texts_of_up_to_512_tokens_need_few_graphs(folder):
    task, _ = first_batch("text-classification", folder)
    task._model.max_length = 512
    batches = (dict.fromkeys(("input_ids", "attention_mask"), torch.ones(1, length)) for length in range(1, 513))
    padded = [task.pad_for_graph(batch)["input_ids"].shape[1] for batch in batches]
    assert len(set(padded)) == 20
    assert all(length <= to <= max(length + 7, 1.25 * length) for length, to in enumerate(padded, start=1))


def forward_on_a_fake_gpu(task, batch):
    """It needs no GPU, and raises where a CPU tensor meets a GPU tensor."""
    model, gpu = task.build_model(), torch.device("cuda:0")
    (part,) = batch.laid_out(len(batch), few_shapes=True, agree=int).split(len(batch))
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():

        def there(tensor):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=gpu)

        for module in model.modules():
            for own in module._parameters, module._buffers:
                own.update({name: there(tensor) for name, tensor in own.items() if tensor is not None})
        tensors = task.pad_for_graph({name: there(tensor) for name, tensor in part.tensors.items()})
        try:
            if batch.store:
                task.train_set.open_store(gpu)
                tensors = task.train_set.store.gather(tensors)
            prepared = task.prepare(tensors)
            return task.loss(task.forward(model, prepared), prepared).device
        finally:
            image_task._normalization.cache_clear()
            on_device.cache_clear()


@pytest.mark.parametrize("kind", KINDS)
def test_no_tensor_of_a_built_in_task_is_on_the_wrong_device(kind, folder):
    assert forward_on_a_fake_gpu(*first_batch(kind, folder)).type == "cuda"


def test_a_tensor_on_the_wrong_device_is_caught():
    with pytest.raises(RuntimeError, match="device"):
        forward_on_a_fake_gpu(Uncapturable(lambda outputs, calls: outputs + torch.zeros(2)), whole(Points(8)))


@pytest.mark.parametrize(
    ("task", "said"),
    [(Uncapturable(lambda outputs, calls: outputs * calls), "a Python value"), (PlainDescent(), "fused=fused")],
)
def test_a_step_that_cannot_be_replayed_runs_eagerly_with_a_warning(task, said, tmp_path):
    heard = Recorder()
    summary = fit(task, Settings(out=tmp_path, cuda_graphs=True), CPU, sinks=[heard])
    assert (summary["status"], summary["plan"]["cuda_graphs"]["value"]) == ("done", False)
    assert any(said in warning.cause for warning in heard.of(Warned))


def test_a_capture_that_fails_within_the_run_changes_nothing_but_the_speed(tmp_path, monkeypatch):
    captures, heard = [], Recorder()

    class Failing(ReplayingCapture):
        def capture(self, step):
            captures.append(replay := super().capture(step))
            if len(captures) > 1:  # the first is the trial's
                raise torch.cuda.OutOfMemoryError("CUDA out of memory")
            return replay

    fit(Toy(stateful=True), Settings(out=tmp_path / "graphed", cuda_graphs=True), CPU)
    monkeypatch.setattr(cuda_graphs, "capture_on", lambda device: Failing())
    summary = fit(Toy(stateful=True), Settings(out=tmp_path / "run", cuda_graphs=True), CPU, sinks=[heard])
    assert summary["plan"]["cuda_graphs"]["value"] is False
    assert ["CUDA graphs are off from step 2" in note.message for note in heard.of(Noted)] == [True]
    assert Folder(tmp_path / "run").outcome() == Folder(tmp_path / "graphed").outcome()


def test_graphs_go_first_when_memory_runs_out_then_the_images_and_only_then_the_micro_batch(folder):
    task, batch = first_batch("crop", folder)
    torch.manual_seed(0)
    engine, store, states = Engine(task, task.build_model(), Device(PLAN), GRAPHED, lr=1), task.train_set.store, []
    for _ in range(3):
        engine.step(batch, 0.01)

    def allocate(*given):
        states.append((engine.graph_step.captured, store.is_freed, engine.micro_batch))
        if len(states) <= 3:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")

    engine.model.register_forward_hook(allocate)
    engine.eval_step(batch)
    assert states[:4] == [
        (1, False, MicroBatchConfig(8)),
        (0, False, MicroBatchConfig(8)),
        (0, True, MicroBatchConfig(8)),
        (0, True, MicroBatchConfig(4)),
    ]
    before = flat_weights(engine.model)
    assert engine.step(batch, 0.01).isfinite()
    assert not torch.equal(flat_weights(engine.model), before)


def test_shapes_beyond_the_most_graphs_are_trained_all_the_same(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_GRAPHS", 2)
    task, engines = Toy(), []
    for variant in GRAPHED, PLAN.variant:
        torch.manual_seed(0)
        engines.append(Engine(task, task.build_model(), Device(PLAN), variant, lr=1))
        for samples in (3, 4, 5) * 3:
            engines[-1].step(whole(Points(samples)), 2**-7)
    assert engines[0].graph_step.captured == 2
    assert torch.equal(*(flat_weights(engine.model) for engine in engines))


def test_an_engine_and_its_graphs_are_freed_without_the_collector():
    task = Toy()
    gc.disable()
    try:
        engine = Engine(task, task.build_model(), Device(PLAN), GRAPHED, lr=1)
        for _ in range(3):
            engine.step(whole(Points(8)), 0.01)
        step = weakref.ref(engine.graph_step)
        del engine
        assert step() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("ends", "raised"), [(True, ValueError), (False, CudaGraphsFailed)])
def test_only_a_capture_that_does_not_end_gives_the_process_up(monkeypatch, ends, raised):
    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            assert capture_error_mode == "thread_local"

        def capture_end(self):
            if not ends:
                raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    def step():
        raise ValueError("the first cause")

    for name in ("Stream", "graph_pool_handle", "synchronize", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, lambda: None)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    with pytest.raises(raised, match="the first cause"):
        cuda_graphs.CudaCapture().capture(step)


def test_a_signal_that_breaks_a_capture_stops_the_run_and_is_no_failure_of_the_graphs(tmp_path, monkeypatch):
    class Interrupted(ReplayingCapture):
        def capture(self, step):
            try:
                signal.raise_signal(signal.SIGTERM)
            finally:
                raise CudaGraphsFailed("the capture did not end")

    monkeypatch.setattr(cuda_graphs, "capture_on", lambda device: Interrupted())
    with pytest.raises(Stopped), StopSignal().listening() as stop:
        fit(Toy(stateful=True), Settings(out=tmp_path, cuda_graphs=True), CPU, stop=stop)
    assert read_json(tmp_path / "measurements.json")["cuda_graphs_failure"] is None
