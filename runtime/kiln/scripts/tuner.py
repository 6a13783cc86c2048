"""Applies the plan to a script's models and optimizers, between its steps, and says what it chose."""

import json
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from kiln.errors import print_stderr
from kiln.launch.rank import script_hooks, share_of_machine
from kiln.observe.terminal import choice_table
from kiln.plan import Choice, Measurements, Trial, Workload
from kiln.plan.compute import fused_optimizer
from kiln.plan.inputs import PlanInputs
from kiln.plan.script import TUNED, UNTOUCHED, ModelPlan, is_wanted
from kiln.scripts.loaders import LoaderTuner
from kiln.scripts.models import Interceptor, ModelFinder, is_in_backward
from kiln.scripts.trials import ModelTrials, RecordedCall, TunedCall, fused_step_failure, has_hooks, model_obstacles
from kiln.scripts.watcher import rank_and_world_size
from kiln.settings import Settings
from kiln.system.machine import Machine, probe
from kiln.tasks.models.layers import first_line, size_of_model
from kiln.trainer.torch_compile import layers_to_compile

_MOST_MODELS = 4
_MOST_OF_MEMORY = 0.25
"""For the copy of the weights that a trial keeps on the host."""
_FUSED = {torch.optim.AdamW: "adamw", torch.optim.Adam: "adamw", torch.optim.SGD: "sgd"}
"""Each with the name that the plan's rule knows. A subclass may step in its own way."""


def announce(subject: str, choices: Mapping[str, Choice[Any]]) -> None:
    if choices and rank_and_world_size()[0] == 0:
        print_stderr(f"tuning {subject}:\n{choice_table(choices)}")


class Tuner:
    """An optimizer's first step shows its models, and the second their batches. Tuning follows that."""

    def __init__(self, asked: str, finder: ModelFinder, needs_eager_backward: Callable[[], bool]) -> None:
        self._settings, self._finder = Settings(**json.loads(asked)), finder
        self._needs_eager_backward = needs_eager_backward
        self._has_model = False
        self._fused: weakref.WeakKeyDictionary[Optimizer, FusedStep] = weakref.WeakKeyDictionary()
        self._announced: set[str] = set()
        self.tune_loader = LoaderTuner(self._settings, self._inputs, self._announce_once).begin_epoch

    @cached_property
    def _machine(self) -> Machine:
        return share_of_machine(probe(), "cpu")

    def _inputs(self, device: torch.device, workload: Workload) -> PlanInputs:
        settings = replace(self._settings, device=str(device) if device.type == "cuda" else "cpu")
        if torch.are_deterministic_algorithms_enabled():  # the script wants the same result each time
            settings = replace(settings, deterministic=True)
        return PlanInputs(self._machine, settings, Measurements(workload=workload))

    def _announce_once(self, subject: str, choices: Mapping[str, Choice[Any]]) -> None:
        """A script may build a loader for each epoch, or an optimizer for each sample."""
        if (key := repr([subject, *((name, choice.value) for name, choice in choices.items())])) not in self._announced:
            self._announced.add(key)
            announce(subject, choices)

    def before_step(self, optimizer: Optimizer, *, has_closure: bool) -> None:
        if fused := self._fused.get(optimizer):
            fused.begin(optimizer, has_closure=has_closure)

    def after_step(self, optimizer: Optimizer) -> None:
        if fused := self._fused.get(optimizer):
            fused.end()
        found = self._finder.found[optimizer]
        wanted = [name for name in TUNED[:3] if is_wanted(self._settings, name)]
        if found.steps == 2 and is_wanted(self._settings, "fused_optimizer"):
            self._announce_once(type(optimizer).__name__, {"fused_optimizer": self._fuse(optimizer)})
        if wanted and found.steps == 1:
            for interceptor in found.interceptors:
                interceptor.call = ModelTuner(self._inputs, self._needs_eager_backward)
        elif wanted:
            if found.steps == 2:
                self._keep_largest(found.interceptors, wanted)
            for interceptor in found.interceptors:
                if isinstance(interceptor.call, ModelTuner) and (model := interceptor.module()) is not None:
                    interceptor.call.after_step(model, found.steps)

    def _keep_largest(self, interceptors: list[Interceptor], wanted: list[str]) -> None:
        def size(interceptor: Interceptor) -> int:
            return 0 if (model := interceptor.module()) is None else size_of_model(model).parameters

        for interceptor in sorted(interceptors, key=size, reverse=True)[_MOST_MODELS:]:
            interceptor.call = None
        self._has_model |= bool(interceptors)
        if not self._has_model:
            reason = "left alone: the script has compiled its model, or calls it on several GPUs or by another method"
            self._announce_once("the model", {name: Choice(getattr(UNTOUCHED, name), reason) for name in wanted})

    def _fuse(self, optimizer: Optimizer) -> Choice[bool]:
        """No timing decides this, since ranks that round differently would drift apart."""
        groups, weights = optimizer.param_groups, list(_weights_of(optimizer))
        if any(group.get("fused") is not None or group.get("foreach") is not None for group in groups):
            return Choice(any(group.get("fused") for group in groups), "the script chooses its own kernel")
        if type(optimizer) not in _FUSED:
            return Choice(False, f"{type(optimizer).__name__} has no fused kernel")
        inputs = self._inputs(weights[0].device, Workload())
        choice = fused_optimizer(replace(inputs, settings=replace(inputs.settings, optimizer=_FUSED[type(optimizer)])))
        if not choice.value:
            return choice
        if not all(map(_is_plain, groups)):
            return Choice(False, "left alone: its weights are not plain fp32 ones, or its options need another kernel")
        with script_hooks.paused():
            if failure := fused_step_failure(optimizer):
                return Choice(False, f"left alone: {failure}")
        self._fused[optimizer] = FusedStep(optimizer)
        return choice


def _weights_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


def _is_plain(group: dict[str, Any]) -> bool:
    kinds = {(type(weight), weight.dtype, weight.is_cuda or weight.is_cpu) for weight in group["params"]}
    is_special = group.get("capturable") or group.get("differentiable") or isinstance(group["lr"], Tensor)
    return kinds <= {(nn.Parameter, torch.float32, True)} and not is_special


class FusedStep:
    """The option is set for the length of a step alone, so the script's checkpoints never hold it."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._groups: list[dict[str, Any]] = []
        self._count = len(optimizer.param_groups)
        optimizer.register_state_dict_post_hook(_with_steps_on_host)

    def begin(self, optimizer: Optimizer, *, has_closure: bool) -> None:
        for number, group in enumerate(optimizer.param_groups):
            is_known = number < self._count or _is_plain(group)
            if is_known and group["fused"] is None and self._is_ready(optimizer, group, has_closure):
                group["fused"] = True
                self._groups.append(group)

    def end(self) -> None:
        while self._groups:
            self._groups.pop()["fused"] = None

    def _is_ready(self, optimizer: Optimizer, group: dict[str, Any], has_closure: bool) -> bool:
        """The kernel takes dense tensors of one layout, and SGD's takes momentum for all weights or for none."""
        for weight in group["params"]:
            gradient, state = weight.grad, optimizer.state.get(weight, {})
            if gradient is None and not (has_closure and weight.requires_grad):
                continue
            moment = state.get("exp_avg", state.get("momentum_buffer"))
            if moment is None and group.get("momentum"):
                return False
            for other in (gradient, moment):
                if other is not None and (other.is_sparse or other.stride() != weight.stride()):
                    return False
            if weight.is_cuda and "step" in state and not state["step"].is_cuda:
                state["step"] = state["step"].to(weight.device, torch.float32, non_blocking=True)
        return True


def _with_steps_on_host(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Where the script's own kernel keeps them. On the GPU, it would wait for each."""
    states = {
        key: each | {"step": each["step"].cpu()} if "step" in each else each for key, each in saved["state"].items()
    }
    return saved | {"state": states}


class ModelTuner:
    """Records a call of one model, runs the trials that the plan wants after that step, and makes its later calls."""

    def __init__(
        self, inputs: Callable[[torch.device, Workload], PlanInputs], needs_eager_backward: Callable[[], bool]
    ) -> None:
        self._inputs, self._needs_eager_backward = inputs, needs_eager_backward
        self._plan: ModelPlan | None = None
        self._tuned: TunedCall | None = None
        self._recorded: RecordedCall | None = None
        self._wants_batch, self._is_training, self._is_recomputed = True, True, False
        self._hooks_seen = RemovableHandle.next_id

    def __call__(self, model: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        self._is_recomputed |= is_in_backward()
        if self._tuned and self._hooks_seen != RemovableHandle.next_id:
            self._hooks_seen = RemovableHandle.next_id
            if has_hooks(model):
                self._give_up(f"{type(model).__name__} now has hooks, and goes on untouched")
        if self._wants_batch:
            self._wants_batch, self._recorded = False, RecordedCall(arguments, options)
            return self._recorded.run(model)
        if self._tuned and model.training == self._is_training and not _is_autocasting(self._tuned):
            try:
                return self._tuned(model, arguments, options, may_compile=not self._needs_eager_backward())
            except Exception as error:
                if type(error).__module__ == "torch.utils.checkpoint":  # that is how it ends a recomputation
                    raise
                failure = first_line(getattr(error, "inner_exception", error))
            outputs = model._call_impl(*arguments, **options)  # if the fault is the script's own, this raises it
            self._give_up(f"{type(model).__name__} failed when tuned, and goes on untouched: {failure}")
            return outputs
        return model._call_impl(*arguments, **options)

    def _give_up(self, warning: str) -> None:
        self._tuned = self._plan = None
        self._wants_batch = False
        print_stderr(f"warning: {warning}")

    def after_step(self, model: nn.Module, steps: int) -> None:
        if recorded := self._recorded:
            self._recorded = None
            with script_hooks.paused():
                self._tune(model, recorded, steps)
        elif self._plan and steps.bit_count() == 1:  # whether compiling pays is asked again as the run doubles
            self._plan = self._after(self._plan, steps)
            self._wants_batch = self._plan.next_trial() is not None

    def _tune(self, model: nn.Module, recorded: RecordedCall, steps: int) -> None:
        plan, earlier = self._plan, self._plan
        if plan is None:
            workload = replace(size_of_model(model), steps=steps, compiled_layers=layers_to_compile(model))
            if any(isinstance(part, nn.ConvTranspose2d) for part in model.modules()):  # a generator may have no other
                workload = replace(workload, convolutional=True)
            plan = ModelPlan(self._inputs(next(model.parameters()).device, workload))
        obstacles = model_obstacles(model, recorded, needs_eager_backward=self._needs_eager_backward())
        if self._is_recomputed:
            obstacles = dict.fromkeys(TUNED, "the script calls it within `checkpoint`")
        elif sum(each.nbytes for each in model.parameters()) > _MOST_OF_MEMORY * plan.inputs.machine.memory_bytes:
            obstacles = dict.fromkeys(TUNED, "a trial's copy of its weights may not fit in memory") | obstacles
        if earlier and obstacles.keys() - earlier.obstacles.keys() - {"compile"}:
            self._tuned = None
        plan = replace(plan, obstacles=obstacles)
        trials = ModelTrials(model, recorded)
        while variant := plan.next_trial():
            if variant.compile and rank_and_world_size()[0] == 0:
                print_stderr("compiling the model, which may take minutes; --compile off skips it")
            trial = trials.run(variant)
            plan = self._after(plan, steps, trial)
            if trial.failure and variant == UNTOUCHED:
                plan = replace(plan, obstacles=dict.fromkeys(TUNED, f"no trial is possible: {trial.failure}"))
        self._plan, self._is_training = plan, recorded.is_training
        self._tuned = None if plan.variant == UNTOUCHED else trials.call_for(plan.variant)
        choices = plan.choices()
        announce(type(model).__name__, {"compile": choices["compile"]} if earlier else choices)

    @staticmethod
    def _after(plan: ModelPlan, steps: int, *trials: Trial) -> ModelPlan:
        known = plan.inputs.measurements
        known = replace(known, workload=replace(known.workload, steps=steps), trials=(*known.trials, *trials))
        return replace(plan, inputs=replace(plan.inputs, measurements=known))


def _is_autocasting(tuned: TunedCall) -> bool:
    """The script has turned autocast on for this call, though it was off for the one that was tried."""
    return tuned.variant.precision != "fp32" and torch.is_autocast_enabled(tuned.device.type)
