"""A packed step with a chunked loss, against Transformers' own loss on each sequence alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import settings as hypothesis
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from kiln.data.sampler import BatchIndexes
from kiln.data.sequences import Packing, SequenceBatch
from kiln.data.spec import DataSpec, SourceSpec
from kiln.plan import Measurements, MicroBatchConfig, make_plan
from kiln.tasks.builtin import open_task
from kiln.tasks.causal_lm import attention
from kiln.tasks.causal_lm.attention import PACKABLE, _attention, _define_varlen_attention
from kiln.tasks.causal_lm.forward import fuse_layers
from kiln.trainer import cuda_graphs
from kiln.trainer.device import Device
from kiln.trainer.engine import Engine
from kiln.trainer.trials import TrialSteps, replay_obstacle
from tests.runtime.chat import chat_model, write_preferences, write_rows
from tests.runtime.replay import ReplayingCapture
from tests.runtime.toy import flat_weights
from tests.runtime.training import CPU

ROWS = BatchIndexes.of(range(6))


def engine_for(settings, micro_batch=2, checkpointing=False, few_shapes=False):
    task, settings = open_task(settings)
    plan = make_plan(CPU, settings, Measurements())
    load = MicroBatchConfig(micro_batch, checkpointing)
    engine = Engine(task, task.build_model(), Device(plan), plan.variant, lr=1, micro_batch=load)
    engine.few_shapes = few_shapes
    return engine


def sequences_of(batch):
    fields = batch.tensors
    for row, length in enumerate(fields["attention_mask"].sum(1).tolist()):
        starts = (fields["position_ids"][row, :length] == 0).nonzero()[:, 0].tolist()
        for start, end in zip(starts, [*starts[1:], length], strict=True):
            yield fields["input_ids"][row, None, start:end], fields["labels"][row, None, start:end]


def log_probability(model, ids, labels):
    logits = model(input_ids=ids).logits[0, :-1]
    return -torch.nn.functional.cross_entropy(logits, labels[0, 1:], reduction="sum")


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same_as_unpacked(engine, folder):
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    if hasattr(engine.model, "peft_config"):
        import peft

        for name, weight in engine.model.named_parameters():
            weight.data += 0.1 * torch.randn_like(weight) * ("lora_B" in name)
        plain = peft.get_peft_model(plain, engine.model.peft_config["default"])
        plain.load_state_dict(engine.model.state_dict())
    batch = engine.task.train_set.load_batch(ROWS)
    wanted = -sum(log_probability(plain, *each) for each in sequences_of(batch)) / batch.total_weight
    wanted.backward()
    torch.testing.assert_close(engine.forward_backward(batch), wanted)
    torch.testing.assert_close(gradients(engine.model), gradients(plain), atol=1e-5, rtol=1e-3)
    assert any(gradient.any() for gradient in gradients(plain).values())


@pytest.mark.parametrize("kind", [*PACKABLE, "gemma3", "gemma2", "lfm2"])
def test_each_family_has_the_loss_and_gradients_of_unpacked_sequences(chats, kind, tmp_path):
    folder = chat_model(tmp_path / "model", kind, router_aux_loss_coef=0.0)
    for few_shapes in (False, True):
        engine = engine_for(replace(chats, model=folder), 2 + 4 * few_shapes, few_shapes=few_shapes)
        assert engine.task.train_set.packing.packs == (kind not in ("gemma2", "lfm2"))
        assert not engine.task.packing_facts().has_full_logits
        assert_same_as_unpacked(engine, folder)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "cohere", "granite"])
@pytest.mark.parametrize("options", [{"micro_batch": 1}, {"micro_batch": 1, "checkpointing": True, "few_shapes": True}])
def test_a_frozen_head_gives_the_same_gradients_with_any_cap_or_scale(chats, kind, options, tmp_path, monkeypatch):
    monkeypatch.setattr("kiln.tasks.causal_lm.forward._FEWEST_TOKENS", 5)
    monkeypatch.setattr("kiln.tasks.causal_lm.forward._LOGITS_AT_ONCE", {"cpu": 1})
    folder = chat_model(tmp_path / "model", kind)
    assert_same_as_unpacked(engine_for(replace(chats, model=folder, lora=True), **options), folder)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("options", [{}, {"few_shapes": True, "checkpointing": True}])
@pytest.mark.parametrize("packing", [True, False])
def test_a_mixture_of_experts_has_the_router_loss_of_transformers(chats, kind, options, packing, tmp_path):
    folder = chat_model(tmp_path / "model", kind, router_aux_loss_coef=2.0)
    write_rows(chats.data, [{"prompt": "a" * number + "?", "completion": "yes"} for number in range(1, 9)])
    engine = engine_for(replace(chats, model=folder, packing=packing), 6, **options)
    batch, plain = engine.task.train_set.load_batch(ROWS), transformers.AutoModelForCausalLM.from_pretrained(folder)
    fields = {name: batch.tensors[name].clone() for name in ("input_ids", "attention_mask", "labels")}
    wanted = plain(**fields, output_router_logits=True)
    wanted.loss.backward()
    torch.testing.assert_close(engine.forward_backward(batch), wanted.loss - 2 * wanted.aux_loss)
    torch.testing.assert_close(gradients(engine.model), gradients(plain), atol=1e-5, rtol=1e-3)


def test_a_model_whose_window_packing_would_miss_is_padded(chats, tmp_path, monkeypatch):
    folder = chat_model(tmp_path / "model", "mistral", sliding_window=60)
    assert engine_for(replace(chats, model=folder)).task.packing_facts().is_packed
    monkeypatch.setattr(attention, "_attention", lambda *own, sliding_window, **given: _attention(*own, **given))
    engine = engine_for(replace(chats, model=folder))
    assert "did not get the loss" in engine.task.packing_facts().obstacle
    assert_same_as_unpacked(engine, folder)


def test_a_padded_model_keeps_its_own_attention_if_the_quicker_one_differs(chats, tmp_path, monkeypatch):
    folder, sdpa = chat_model(tmp_path / "model", "gemma2"), attention.sdpa
    assert engine_for(replace(chats, model=folder)).model.config._attn_implementation != "sdpa"
    monkeypatch.setattr(attention, "sdpa", lambda *given, **options: sdpa(*given[:4], None, **options))
    assert_same_as_unpacked(engine_for(replace(chats, model=folder)), folder)


def test_a_model_that_changes_its_logits_in_an_unknown_way_computes_them_itself(chats, tmp_path):
    mamba = {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 16}
    folder = chat_model(tmp_path / "model", "falcon_h1", lm_head_multiplier=0.5, **mamba)
    engine = engine_for(replace(chats, model=folder))
    assert engine.task.packing_facts().has_full_logits
    assert_same_as_unpacked(engine, folder)


def test_plain_text_attends_within_each_document_unless_its_run_began_otherwise(chats):
    write_rows(chats.data, [{"text": f"document {number} " * (1 + number % 3)} for number in range(40)])
    settings = replace(chats, objective="causal-lm", max_length=50)
    engine = engine_for(settings)
    assert len(list(sequences_of(engine.task.train_set.load_batch(ROWS)))) > 2 * len(ROWS)
    assert_same_as_unpacked(engine, chats.model)
    spec = DataSpec(kind="text", objective="causal-lm", sources=(SourceSpec(),), separates_documents=False)
    as_released, _ = open_task(settings, spec)
    assert as_released.train_set.load_batch(ROWS).total_weight == 49 * len(ROWS)


def test_only_the_trained_tokens_get_logits(chats):
    class Logits(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function is torch.ops.aten.mm.default and result.shape[1] == engine.model.config.vocab_size:
                self.rows += len(result)
            return result

    engine = engine_for(replace(chats, lora=True))
    batch = engine.task.train_set.load_batch(ROWS)
    with Logits() as seen:
        engine.forward_backward(batch)
    assert seen.rows == batch.total_weight < batch.tokens / 4


@pytest.mark.parametrize("packing", [True, False])
def test_dpo_has_the_loss_of_trl(chats, packing, tmp_path):
    import datasets
    import peft
    import trl

    write_preferences(chats.data, 6)
    engine = engine_for(replace(chats, val=chats.data, packing=packing))
    for name, weight in engine.model.named_parameters():
        weight.data += 0.3 * torch.randn_like(weight) * ("lora_B" in name)
    rows = [row.conversation for row in engine.task._tables["train"].rows()]
    rows = [{"prompt": row.messages[:1], "chosen": row.messages[1:], "rejected": row.rejected[1:]} for row in rows]
    theirs = trl.DPOTrainer(
        chats.model,
        args=trl.DPOConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to="none"),
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    theirs.model.load_state_dict(engine.model.state_dict())
    wanted = theirs.compute_loss(theirs.model.train(), theirs.data_collator(list(theirs.train_dataset)))
    wanted.backward()
    assert abs(wanted.item() - np.log(2)) > 0.01
    torch.testing.assert_close(engine.forward_backward(engine.task.train_set.load_batch(ROWS)), wanted)
    torch.testing.assert_close(gradients(engine.model), gradients(theirs.model), atol=1e-5, rtol=1e-3)


@hypothesis(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(2, 300), min_size=1, max_size=12), st.integers(1, 4), st.booleans(), st.booleans())
def test_a_layout_scores_every_trained_token_once_within_its_budget(lengths, most, packs, few_shapes):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids, positions = mask.cumsum().reshape(mask.shape) * mask, np.arange(mask.shape[1]) * mask
    labels = np.where(positions % 3 == 1, ids, -100)
    fields = {"input_ids": ids, "attention_mask": mask, "position_ids": positions, "labels": labels}
    packing = Packing(packs=packs, longest_sample=max(lengths), longest_sequence=max(lengths))
    batch = replace(SequenceBatch.of(fields, (labels > 0).sum(1)), packing=packing)
    scored = []
    for part in batch.laid_out(most, few_shapes=few_shapes, agree=lambda count: count + 1).split(most):
        own = part.tensors
        is_real = torch.cat([part.weights > 0, torch.tensor([False])])[own["slots"]]
        assert (own["input_ids"].flatten()[own["places"]] + 1 == own["targets"])[is_real].all()
        assert torch.equal(own["counts"] * (part.weights > 0), part.weights)
        assert own["input_ids"].count_nonzero() <= most * max(lengths)
        assert few_shapes or not packs or not is_real.any() or own["input_ids"].all()
        scored += own["targets"][is_real].tolist()
    assert sorted(scored) == labels[labels > 0].tolist()


@pytest.mark.parametrize("window", [None, 7])
def test_flash_attention_is_called_with_arguments_that_torch_takes(window):
    """On fake tensors, which need no GPU."""
    _define_varlen_attention()
    with FakeTensorMode():
        query, key = (torch.empty(1, heads, 64, 16, device="cuda", dtype=torch.bfloat16) for heads in (4, 2))
        given = {"packed_bounds": torch.empty(33, dtype=torch.int32, device="cuda"), "packed_dtype": torch.bfloat16}
        output, _ = _attention(None, query, key, key, None, sliding_window=window, packed_longest=40, **given)
    assert output.shape == (1, 64, 4, 16)


@pytest.mark.parametrize(
    ("kind", "fused"),
    [("qwen3", ["Qwen3MLP", "Qwen3RMSNorm"]), ("gemma3_text", ["Gemma3MLP"]), ("phi3", ["Phi3RMSNorm"])],
)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_layers_that_a_gpu_fuses_give_the_same_gradients(chats, kind, fused, checkpointing, tmp_path):
    """Gemma's norm adds one to its weight, and Phi's MLP has one projection for both halves."""
    folder = chat_model(tmp_path / "model", kind)
    engine = engine_for(replace(chats, model=folder, lora=True), checkpointing=checkpointing)
    for name, weight in engine.model.named_parameters():
        weight.data += 0.3 * torch.randn_like(weight) * ("norm" in name)
    before = set(map(type, engine.model.modules()))
    fuse_layers(engine.model, on_gpu=True)
    assert sorted(each.__name__ for each in set(map(type, engine.model.modules())) - before) == fused
    assert_same_as_unpacked(engine, folder)


@pytest.mark.parametrize("kind", ["qwen3", "gemma2"])
def test_padded_micro_batches_read_nothing_back(chats, kind, tmp_path):
    engine = engine_for(replace(chats, model=chat_model(tmp_path / "model", kind), packing=False))
    steps = TrialSteps(engine.task, engine.model, engine.device, engine.task.train_set.load_batch(ROWS))
    assert replay_obstacle(steps, replace(engine.device.plan.variant, cuda_graphs=True)) is None


def graphed_steps(settings, monkeypatch, capture):
    monkeypatch.setattr(cuda_graphs, "capture_on", lambda device: capture)
    task, settings = open_task(settings)
    plan, rng = make_plan(CPU, settings, Measurements()), np.random.default_rng(0)
    torch.manual_seed(0)
    variant, load = replace(plan.variant, cuda_graphs=bool(capture)), MicroBatchConfig(2)
    engine = Engine(task, task.build_model(), Device(plan), variant, lr=1, max_grad_norm=1.0, micro_batch=load)
    engine.few_shapes = True
    batches = [task.train_set.load_batch(BatchIndexes.of(rng.choice(30, 6, replace=False))) for _ in range(6)]
    return [engine.step(batch, 2**-7).item() for batch in batches], flat_weights(engine.model).tolist()


@pytest.mark.parametrize("fails_at", [None, 3])
def test_micro_batches_replayed_one_by_one_give_the_eager_steps(chats, fails_at, monkeypatch):
    """Only the first step is eager. A capture that fails in the middle of a step loses none of its gradients."""

    class Counting(ReplayingCapture):
        captures = warm_ups = 0

        def warm_up(self, step):
            self.warm_ups += 1
            step()

        def capture(self, step):
            self.captures += 1
            replay = super().capture(step)
            if fails_at and self.captures >= fails_at:
                raise torch.cuda.OutOfMemoryError("CUDA out of memory")
            return replay

    settings, capture = replace(chats, lora=True), Counting()
    assert graphed_steps(settings, monkeypatch, capture) == graphed_steps(settings, monkeypatch, None)
    assert capture.captures >= 3
    assert fails_at or capture.warm_ups < capture.captures
