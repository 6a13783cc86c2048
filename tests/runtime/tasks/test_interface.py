"""What a custom task can define: collate, a scalar loss, its evaluation, a scheduler, and how it is saved."""

import pickle
from dataclasses import replace

import pytest
import safetensors.torch
import torch
import transformers
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn

from kiln.errors import InputError
from kiln.observe.events import Planned, Stepped, Warned
from kiln.settings import Settings
from kiln.trainer.fit import fit
from kiln.trainer.schedule import make_schedule
from tests.faults.runs import Folder
from tests.runtime.inference.runs import kiln
from tests.runtime.sequences import Tagger
from tests.runtime.toy import Normalized, Toy
from tests.runtime.training import CPU, Recorder, read_events, stopped_at


def trained(task, out):
    model = task.build_model()
    model.load_state_dict(safetensors.torch.load_file(out / "model.safetensors"))
    return model


@pytest.mark.parametrize("micro_batch_size", [10, 3, 1])
def test_a_mean_over_tokens_trains_as_a_plain_loop_does(tmp_path, micro_batch_size):
    task, settings = Tagger(), Settings(out=tmp_path, micro_batch_size=micro_batch_size, keep_weights="last")
    fit(task, settings, CPU)

    torch.manual_seed(0)
    model, schedule = task.build_model(), make_schedule(task, settings)
    optimizer = task.build_optimizer(model, lr=0.5, weight_decay=0, fused=False)
    scheduler, curve = task.build_scheduler(optimizer, schedule.steps), []
    for step in range(schedule.steps):
        batch = task.collate(
            [task.train_set[each.index] for each in schedule.sampler.batch_indexes(step) if not each.padding]
        )
        (loss := task.loss(task.forward(model, batch), batch)).backward()
        curve.append(pytest.approx((loss.item(), scheduler.get_last_lr()[0]), rel=1e-4))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    assert [(event["loss"], event["lr"]) for event in read_events(tmp_path, "step")] == curve
    torch.testing.assert_close(trained(task, tmp_path).state_dict(), model.state_dict(), atol=1e-5, rtol=0)


def test_metrics_are_over_the_whole_set(tmp_path):
    summary = fit(task := Tagger(), Settings(out=tmp_path, micro_batch_size=4, max_steps=2), CPU)
    for split, dataset in (("val", task.val_set), ("test", task.test_set)):
        outputs = task.forward(trained(task, tmp_path), batch := task.collate(dataset)).detach()
        scores, tags = task.metric_inputs(outputs, batch)
        f1 = f1_score(tags, scores.argmax(1), average="macro")
        expected = {"loss": task.loss(outputs, batch).item(), "f1": f1, "sklearn_f1": f1, "tokens": len(tags)}
        expected |= {"auc": roc_auc_score(tags, scores, multi_class="ovr")} if split == "val" else {}
        assert {name: summary[f"{split}_{name}"] for name in expected} == pytest.approx(expected, abs=1e-5)


class OnPlateau(Tagger):
    def build_scheduler(self, optimizer, steps):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=1, threshold=10)


@pytest.mark.parametrize("kind", [Tagger, OnPlateau])
def test_a_scheduler_resumes_exactly(tmp_path, kind):
    whole, parted = (Settings(out=tmp_path / name, eval_every=2) for name in ("whole", "parted"))
    fit(kind(), whole, CPU)
    stopped_at(5, kind(), parted)
    fit(kind(), parted, CPU)
    assert Folder(parted.out).outcome() == Folder(whole.out).outcome()
    rates = [event["lr"] for event in read_events(parted.out, "step")]
    assert kind is Tagger or rates == [0.5] * 6 + [0.25] * 4
    assert fit(kind(), Settings(out=parted.out, eval_every=2, epochs=3), CPU)["steps"] == 15


def test_the_plan_says_why_a_scheduler_rules_out_graphs_and_idle_flags_are_named(tmp_path):
    fit(
        Tagger(),
        Settings(out=tmp_path, max_steps=2, cuda_graphs=True, warmup_steps=1),
        CPU,
        sinks=[heard := Recorder()],
    )
    assert "scheduler" in heard.of(Planned)[0].plan.cuda_graphs.reason
    assert any("--warmup-steps has no effect" in warning.cause for warning in heard.of(Warned))
    with pytest.raises(InputError, match="its own build_optimizer"):
        fit(Tagger(), Settings(out=tmp_path, optimizer="sgd"), CPU)


@pytest.mark.parametrize(
    ("members", "raised", "said"),
    [
        ({"metric_inputs": lambda *_: 1 / 0}, ZeroDivisionError, "division"),
        ({"metric_inputs": lambda self, outputs, batch: outputs}, InputError, "metric_inputs returned a Tensor"),
        ({"eval_step": lambda self, model, batch: None}, InputError, "return a tuple: loss, outputs"),
        ({"build_metrics": lambda self: {"f1": lambda *_: [][0]}}, IndexError, "range"),
        ({"build_metrics": lambda self: [len]}, InputError, "return a dict"),
        ({"goal": ("max", "f2")}, InputError, "one of: loss, f1, auc"),
        ({"loss_weights": lambda self, batch: batch["tags"].sum()}, InputError, "one weight per sample"),
        ({"collate": lambda self, samples: {"flat": torch.zeros(99)}}, InputError, "'flat' a length of 99"),
        ({"collate": lambda self, samples: {"count": len(samples)}}, InputError, "one number for the whole batch"),
    ],
)
def test_a_mistake_shows_before_the_plan_and_the_first_step(tmp_path, members, raised, said):
    with pytest.raises(raised, match=said):
        fit(type("Mistaken", (Tagger,), members)(), Settings(out=tmp_path), CPU, sinks=[heard := Recorder()])
    assert heard.of(Planned) == heard.of(Stepped) == []


def test_a_scalar_loss_needs_its_weights(tmp_path):
    class Mean(Toy):
        def loss(self, outputs, batch):
            return super().loss(outputs, batch).mean()

    with pytest.raises(InputError, match="define loss_weights"):
        fit(Mean(), Settings(out=tmp_path), CPU)


def test_the_sanity_check_changes_no_weight(tmp_path):
    (unchecked := Toy(stateful=True)).sanity_val_steps = 0
    for name, task in (("checked", Toy(stateful=True)), ("unchecked", unchecked)):
        fit(task, Settings(out=tmp_path / name), CPU)
    assert Folder(tmp_path / "checked").outcome() == Folder(tmp_path / "unchecked").outcome()


def test_a_model_with_tied_weights_loads_with_transformers_and_with_load_state_dict(tmp_path):
    class Tied(Tagger):
        def build_model(self):
            return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1))

        def forward(self, model, batch):
            return model(batch["inputs"]["tokens"]).logits[..., :3]

    fit(task := Tied(), Settings(out=tmp_path, max_steps=2), CPU)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), trained(task, tmp_path).state_dict())


def test_kiln_eval_scores_a_custom_tasks_test_set(tmp_path, capsys):
    (file := tmp_path / "tagger.py").write_text("from tests.runtime.sequences import Tagger\ntask = Tagger()")
    summary = fit(Tagger(), Settings(out=tmp_path / "run", task=file), CPU)
    status, out, _ = kiln(capsys, "eval", tmp_path / "run")
    assert (status, f"loss         {summary['test_loss']:.4f}" in out, "test_set: 2 samples" in out) == (0, True, True)


def test_freeze_takes_names_and_keeps_batch_norm_still(tmp_path):
    torch.manual_seed(0)
    before = (task := Toy(stateful=True)).build_model().state_dict()
    fit(task, Settings(out=tmp_path / "run", freeze="backbone"), CPU)
    after = trained(task, tmp_path / "run").state_dict()
    assert [name for name in before if not torch.equal(before[name], after[name])] == ["5.weight", "5.bias"]
    task.save_model = lambda model, folder: (folder / "model.pkl").write_bytes(pickle.dumps(model))
    fit(task, Settings(out=tmp_path / "pickled", freeze="1", max_steps=1), CPU)
    assert b"kiln" not in (tmp_path / "pickled/model.pkl").read_bytes()
    for names, said in (("0,stem", "stem matches no parameter"), ("*", "nothing to train")):
        with pytest.raises(InputError, match=said):
            fit(task, Settings(out=tmp_path / "other", freeze=names), CPU)


def test_a_mean_that_would_be_nan_or_break_batch_norm_in_some_micro_batch(tmp_path):
    class ByHand(Tagger):
        def loss(self, outputs, batch):
            losses = nn.functional.cross_entropy(outputs.transpose(1, 2), batch["tags"], reduction="none")
            return losses.sum() / (batch["tags"] != -100).sum()

    class Normed(Toy):
        def build_model(self):
            return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(128), nn.Linear(128, 2))

        def loss_weights(self, batch):
            return 1

    whole, single = (fit(ByHand(), Settings(out=tmp_path / str(size), micro_batch_size=size), CPU) for size in (10, 1))
    assert single["val_loss"] == pytest.approx(whole["val_loss"], rel=1e-4)
    (task := Normed()).train_set = task.val_set = [{"x": torch.randn(8, 4, 4), "y": at % 2} for at in range(17)]
    assert fit(task, Settings(out=tmp_path / "normed"), CPU)["steps"] == 6


@pytest.mark.parametrize("steps", [2, 0])
def test_attributes_that_a_released_task_may_have_do_not_stop_it(tmp_path, steps):
    task, heard = Toy(), Recorder()
    task.loss_weights, task.test_set, task.sanity_val_steps = torch.ones(2), [{"x": torch.zeros(8, 4, 4)}], steps
    assert "test_loss" not in fit(task, Settings(out=tmp_path), CPU, sinks=[heard])
    assert sum("test set cannot be scored" in warning.cause for warning in heard.of(Warned)) == 1
    assert (tmp_path / "model.safetensors").exists()


def test_a_plateau_in_the_default_mode_is_the_losss_and_outlasts_a_change(tmp_path):
    class Falling(Toy):
        def build_scheduler(self, optimizer, steps):
            return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)

    fit(Falling(), Settings(out=tmp_path / "falling", epochs=3), CPU)
    assert {event["lr"] for event in read_events(tmp_path / "falling", "step")} == {0.01}
    stopped_at(7, OnPlateau(), settings := Settings(out=tmp_path / "run", eval_every=2))
    fit(OnPlateau(), replace(settings, lr=0.1, allow_changes=True), CPU)
    assert [event["lr"] for event in read_events(settings.out, "step")][6:8] == [0.25, 0.05]


def test_a_model_that_is_pickled_after_checkpointing_holds_nothing_of_the_runtime(tmp_path):
    class Pickled(Normalized):
        def save_model(self, model, folder):
            torch.save(model, folder / "whole.pt")

    fit(Pickled("layers"), Settings(out=tmp_path, max_steps=2, workers=0, gradient_checkpointing=True), CPU)
    assert b"kiln" not in (tmp_path / "whole.pt").read_bytes()
    model = torch.load(tmp_path / "whole.pt", weights_only=False)
    assert (model[1].num_batches_tracked, model.eval()(torch.ones(2, 8, 4, 4)).shape) == (2, (2, 2))
