import copy
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.errors import InputError
from kiln.plan import MicroBatchConfig
from tests.runtime.toy import NORMALIZED, Normalized, PlainDescent, Points, Toy, engine_for, flat_weights, whole


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.sampled_from([0.0, 1.0, 7.0]), min_size=2, max_size=12).filter(any), st.integers(1, 12))
def test_any_micro_batch_gives_the_update_of_a_plain_weighted_step(weights, micro):
    task = PlainDescent(len(weights))
    batch = whole(Points(len(weights), weights))
    engine = engine_for(task, micro_batch_size=micro)
    plain = copy.deepcopy(engine.model)
    expected = (task.loss(plain(batch.tensors["x"]), batch.tensors) * batch.weights).sum() / sum(weights)
    expected.backward()
    torch.optim.SGD(plain.parameters(), lr=0.5).step()

    torch.testing.assert_close(engine.step(batch, lr=0.5), expected.detach())
    torch.testing.assert_close(flat_weights(engine.model), flat_weights(plain))


def test_micro_batches_are_even():
    assert [len(part.weights) for part in whole(Points(9)).split(4)] == [3, 3, 3]


def test_a_batch_with_no_weight_changes_nothing():
    engine = engine_for(Toy(stateful=True))
    before = flat_weights(engine.model)
    engine.step(whole(Points(4, [0.0] * 4)), lr=0.1)
    assert torch.equal(flat_weights(engine.model), before)


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
@pytest.mark.parametrize("tuned", [True, False])
def test_the_plan_reaches_the_forward_pass(precision, dtype, tuned):
    engine = engine_for(Toy(), precision=precision, channels_last=tuned, fused_optimizer=tuned)
    seen = []
    engine.model[0].register_forward_hook(lambda module, inputs, output: seen.append((inputs[0], output)))
    losses = [engine.step(whole(Points(20)), lr=0.01).item() for _ in range(15)]
    assert losses[-1] < losses[0] / 3
    assert seen[0][1].dtype == dtype
    for tensor in seen[0][0], engine.model[0].weight:
        assert tensor.is_contiguous(memory_format=torch.channels_last) == tuned
    assert bool(engine.optimizer.defaults["fused"]) == tuned
    assert engine.scaler.is_enabled() == (precision == "fp16")


def test_the_fused_optimizer_agrees_with_the_plain_one_in_channels_last():
    engines = [engine_for(Toy(), channels_last=tuned, fused_optimizer=tuned) for tuned in (True, False)]
    for engine in engines * 3:
        engine.step(whole(Points(20)), lr=0.01)
    torch.testing.assert_close(*(flat_weights(engine.model) for engine in engines), atol=1e-4, rtol=0)


def test_an_overflow_in_fp16_skips_the_update():
    engine = engine_for(Toy(), precision="fp16")
    engine.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)
    before = flat_weights(engine.model)
    engine.step(whole(Points(20)), lr=0.1)
    assert torch.equal(flat_weights(engine.model), before)
    assert engine.scaler.get_scale() == 2.0**39


def test_a_loss_that_is_already_averaged_is_refused():
    class Averaged(Toy):
        def loss(self, outputs, batch):
            return super().loss(outputs, batch).mean()

    with pytest.raises(InputError, match="one value per sample"):
        engine_for(Averaged()).step(whole(Points(4)), lr=0.1)


class Cramped(PlainDescent):
    """Stands in for a GPU that holds `most` samples, and fails after some gradients have been added."""

    def __init__(self, most, *, needs_checkpointing=False):
        super().__init__(12)
        self.most, self.lacks_checkpointing = most, needs_checkpointing

    def checkpoint_gradients(self, model):
        super().checkpoint_gradients(model)
        self.lacks_checkpointing = False

    def build_model(self):
        model = super().build_model()
        model[0].weight.register_hook(lambda gradient: self.allocate())
        return model

    def forward(self, model, batch):
        self.samples = len(batch["x"])
        return super().forward(model, batch)

    def allocate(self):
        if self.samples > self.most or self.lacks_checkpointing:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("task", "load"),
    [
        (Cramped(4), MicroBatchConfig(3)),
        (Cramped(12, needs_checkpointing=True), MicroBatchConfig(1, checkpointing=True)),
    ],
)
def test_running_out_of_memory_splits_the_step_and_gives_the_same_update(task, load):
    batch = whole(Points(12, [1.0, 0.0, 7.0] * 4))
    split, unsplit = engine_for(task), engine_for(PlainDescent(12))
    torch.testing.assert_close(split.step(batch, lr=0.5), unsplit.step(batch, lr=0.5))
    torch.testing.assert_close(flat_weights(split.model), flat_weights(unsplit.model))
    assert split.micro_batch == load


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.ci)])
@pytest.mark.parametrize("kind", NORMALIZED)
def test_checkpointing_updates_batch_norm_statistics_once(kind, compiled, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    torch.compiler.reset()
    plain = engine_for(Normalized(kind))
    recomputing = engine_for(Normalized(kind), gradient_checkpointing=True, compile=compiled)
    for engine in (plain, recomputing) * 2:
        engine.step(whole(Points(8)), lr=0.1)
    state = recomputing.model.state_dict()
    assert {int(count) for name, count in state.items() if name.endswith("num_batches_tracked")} == {2}
    assert len(graphs) <= 2  # the blocks share them; only the first one's input needs no gradient
    torch.testing.assert_close(state, plain.model.state_dict())


def test_checkpointing_that_was_turned_off_stays_off():
    engine = engine_for(Cramped(12, needs_checkpointing=True), gradient_checkpointing=False)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        engine.step(whole(Points(12)), lr=0.5)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_clipping_bounds_the_update_whatever_the_scaler(precision):
    engine = engine_for(PlainDescent(), precision=precision, max_grad_norm=0.01)
    before = flat_weights(engine.model)
    engine.step(whole(Points(4)), lr=1)
    assert (flat_weights(engine.model) - before).norm() == pytest.approx(0.01, rel=1e-2)
