"""--optimizer, --ema, --eval-every, --metric, --label-smoothing, --class-weights, --mixup and --cutmix."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn.utils.class_weight import compute_class_weight
from timm.data.mixup import mixup_target
from timm.loss import SoftTargetCrossEntropy

from kiln.data.vision.augment import Mixup, mix
from kiln.errors import InputError
from kiln.observe.events import Warned
from kiln.settings import Settings, resolve_settings
from kiln.settings.specs import OPTIMIZERS
from kiln.tasks.builtin import open_task
from kiln.tasks.objectives import Classification, for_training
from kiln.tasks.task import make_optimizer
from kiln.trainer.fit import fit
from tests.faults.runs import Folder
from tests.runtime.toy import Toy, whole
from tests.runtime.training import CPU, Recorder, read_events, stopped_at

OPTIONS = [
    *({"optimizer": name} for name in OPTIMIZERS if name != "adamw"),
    {"ema": 0.9, "eval_every": 2, "metric": "loss"},
    {"mixup": 0.4, "cutmix": 1.0, "label_smoothing": 0.1, "class_weights": "balanced"},
    {"freeze": "0,1"},
]


@pytest.fixture
def images(image_folder, tmp_path):
    return Settings(data=image_folder, model="small-cnn", image_size=8, batch_size=8, epochs=2, out=tmp_path / "run")


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_each_option_learns_resumes_exactly_and_replays_or_says_why_not(images, tmp_path, options):
    settings = replace(images, cuda_graphs=True, **options)
    plan = fit(*open_task(replace(settings, out=tmp_path / "whole")), CPU)["plan"]["cuda_graphs"]
    stopped_at(4, *open_task(settings))
    fit(*open_task(settings), CPU)
    assert Folder(settings.out).outcome() == Folder(tmp_path / "whole").outcome()
    losses = [event["loss"] for event in read_events(settings.out, "step")]
    assert np.mean(losses[-3:]) < losses[0]
    is_fused = OPTIMIZERS[settings.optimizer].has_fused_kernel
    assert (plan["value"], f"{settings.optimizer} has none" in plan["reason"]) == (is_fused, not is_fused)
    with pytest.raises(InputError, match=f"--{next(iter(options))} was"):
        fit(*open_task(images), CPU)


def test_an_optimizer_has_its_own_defaults_and_cannot_be_swapped(images):
    decays = [
        resolve_settings(flags, {}).weight_decay
        for flags in ({}, {"optimizer": "sgd"}, {"optimizer": "sgd", "weight_decay": "0.05"})
    ]
    assert decays == [0.05, 1e-4, 0.05]
    stopped_at(1, *open_task(replace(images, optimizer="sgd")))
    assert read_events(images.out, "start")[0]["lr"] == 0.05
    with pytest.raises(InputError, match="the state of sgd"):
        fit(*open_task(replace(images, allow_changes=True)), CPU)


def test_sgd_survives_a_skipped_first_step_and_a_late_gradient():
    model = torch.nn.ModuleList([torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)])
    plain = copy.deepcopy(model)
    fused, scaler = make_optimizer("sgd", model, lr=0.1, weight_decay=0, fused=True), torch.amp.GradScaler("cpu")
    reference = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9, nesterov=True)
    for factor, used in ((math.inf, 1), (1, 1), (1, 2)):
        scaler.scale(factor * sum(layer(torch.ones(2)).sum() for layer in model[:used])).backward()
        scaler.step(fused)
        scaler.update()
        fused.zero_grad()
        if factor == 1:
            sum(layer(torch.ones(2)).sum() for layer in plain[:used]).backward()
            reference.step()
            reference.zero_grad()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_the_average_is_what_is_validated_and_saved_and_training_does_not_see_it(tmp_path):
    settings = Settings(
        out=tmp_path / "plain", keep_weights="last", checkpoint_every=1, keep_checkpoints=9, deterministic=True
    )
    fit(task := Toy(stateful=True), settings, CPU)
    summary = fit(task, replace(settings, out=tmp_path / "ema", ema=0.3), CPU)
    torch.manual_seed(0)
    average = (model := task.build_model()).state_dict()
    for step, path in enumerate(sorted(settings.out.glob("checkpoints/*/model.safetensors")), 1):
        decay = min(0.3, (1 + step) / (10 + step))
        for name, weight in safetensors.torch.load_file(path).items():
            average[name].copy_(decay * average[name] + (1 - decay) * weight if weight.is_floating_point() else weight)
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "ema/model.safetensors"), dict(average))
    batch = whole(task.val_set).tensors
    assert task.loss(task.forward(model.eval(), batch), batch).mean().item() == pytest.approx(
        summary["val_loss"], rel=0.02
    )


def test_one_epoch_can_stop_early_and_keep_its_best_weights(tmp_path):
    settings = Settings(out=tmp_path, epochs=1, eval_every=3, patience=2, metric="max:val_loss")
    summary = fit(Toy(200), settings, CPU)
    assert [event["step"] for event in read_events(tmp_path, "validation")] == [3, 6, 9]
    assert [summary[key] for key in ("kept_step", "stopped_early", "metric")] == [3, True, "val_loss"]


@pytest.mark.parametrize(("every", "steps"), [("0.000001s", [2, 4, 6]), ("1h", [6])])
def test_an_interval_of_time(tmp_path, every, steps):
    fit(Toy(), Settings(out=tmp_path, eval_every=every), CPU)
    assert [event["step"] for event in read_events(tmp_path, "validation")] == steps


def test_patience_that_cannot_run_out_is_named(tmp_path):
    fit(Toy(), Settings(out=tmp_path, epochs=1, patience=2), CPU, sinks=[heard := Recorder()])
    assert any("--eval-every" in warning.fix for warning in heard.of(Warned))


def test_an_unknown_metric_is_refused_before_training(images):
    with pytest.raises(InputError, match="one of loss, accuracy, f1"):
        open_task(replace(images, metric="spearman"))
    with pytest.raises(InputError, match="one of: loss, accuracy"):
        fit(Toy(), Settings(out=images.out, metric="f1"), CPU)


def test_class_weights_are_scikit_learns_and_leave_validation_alone():
    labels, logits = np.array([0] * 7 + [1] * 2 + [2]), torch.randn(10, 3, generator=torch.Generator().manual_seed(0))
    objective = for_training(Classification, "abc", labels, Settings(class_weights="balanced"))
    trained, plain = (objective.loss(logits, {"labels": torch.tensor(labels)}, training=flag) for flag in (True, False))
    assert (trained / plain).tolist() == pytest.approx(
        compute_class_weight("balanced", classes=np.arange(3), y=labels)[labels]
    )
    assert objective.goal == ("max", "f1")


@pytest.mark.parametrize("mixup", [Mixup(0.5, 0), Mixup(0, 1), Mixup(0.5, 1)])
def test_each_mixed_image_is_its_own_by_the_share_that_its_label_gets(mixup):
    params = mixup.params(np.random.default_rng(0).random((2000, 4)), 12)
    pixels, share = mix((torch.arange(2000) % 2).float().view(-1, 1, 1, 1).expand(-1, 3, 12, 12), torch.tensor(params))
    torch.testing.assert_close(pixels.mean((1, 2, 3))[1::2], share[1::2])
    is_cut = (pixels == pixels.round()).all(dim=(1, 2, 3)).float().mean()
    assert is_cut.item() == pytest.approx(0.5 if mixup == Mixup(0.5, 1) else mixup.cutmix_alpha, abs=0.05)
    assert mixup.cutmix_alpha or share.var().item() == pytest.approx(1 / 8, rel=0.05)  # of Beta(0.5, 0.5)


def test_the_mixed_and_smoothed_loss_is_timms(images):
    task, _ = open_task(replace(images, mixup=1.0, label_smoothing=0.1))
    logits, labels = torch.randn(2, 3, generator=torch.Generator().manual_seed(0)), torch.tensor([0, 2])
    loss = task.loss(logits, {"labels": labels, "own_share": torch.full((2,), 0.7)}).mean()
    torch.testing.assert_close(loss, SoftTargetCrossEntropy()(logits, mixup_target(labels, 3, 0.7, 0.1)))
