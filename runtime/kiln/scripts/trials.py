"""A script's model in a variant of the plan, and the trials that hold it against the untouched one on a real batch."""

import math
import operator
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kiln.plan import Trial, Variant
from kiln.plan.script import TUNED, UNTOUCHED
from kiln.scripts.models import is_compiled
from kiln.scripts.state import parts_of, state_of
from kiln.tasks.models.layers import first_line
from kiln.trainer.device import autocast, to_fp32
from kiln.trainer.torch_compile import compile_backward_early, forwards_replaced, parts_to_compile
from kiln.trainer.trials import NOISE_FACTOR, ROUNDING, median_seconds, relative_error, some_of, state_kept

_PLAIN = (Tensor, int, float, str, type(None), torch.dtype, torch.device)
_OF_A_MODULE = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}

_MAX_ERRORS = 0.05, ROUNDING.weights
"""Of outputs and of gradients. bf16 rounds by 0.4%, and that adds up over the layers."""
_MAX_UPDATE_ERROR = 0.01
_WEIGHTS_PER_GROUP = 8
_TRIAL_LR = 1e-2

_RESHAPES = ("View", "Squeeze", "Unsqueeze", "Reshape", "Permute", "Transpose", "Clone", "UnsafeView", "Select")


def _python_state(model: nn.Module) -> list[Any]:
    """What a trial could not put back: all but the values of its weights and buffers."""
    marks: list[Any] = []
    for module in model.modules():
        marks += [mark for part in parts_of(module, without=_OF_A_MODULE) for mark in state_of(part, 2)]
        marks += map(id, module._buffers.values())
    return marks


def _collectives() -> int:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return 0
    groups: Any = torch.distributed.distributed_c10d._world.pg_map
    return sum(group._get_sequence_number_for_group() for group in groups)


class RecordedCall:
    """One of the script's own calls: a copy of its arguments, and what it was seen to do."""

    def __init__(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._given = arguments, options
        self.inputs: Any = None
        self.obstacle: str | None = "its forward pass has failed"
        self.is_training, self.returns_probabilities = True, False
        self.autocast: dict[str, Any] = {}
        """The script's own, if it is on."""

    def run(self, model: nn.Module) -> Any:
        (arguments, options), self._given = self._given, ((), {})
        try:
            self.inputs, self.is_training = tree_map_only(Tensor, _copy, (arguments, options)), model.training
            if torch.is_autocast_enabled(kind := next(model.parameters()).device.type):
                self.autocast = {"device_type": kind, "dtype": torch.get_autocast_dtype(kind)}
            look = partial(_effects, model, (arguments, options))
            before = look()
        except Exception as error:
            self.obstacle = f"its batch could not be recorded: {first_line(error)}"
            return model._call_impl(*arguments, **options)
        outputs = model._call_impl(*arguments, **options)
        try:
            after, self.returns_probabilities = look(), any(map(_is_a_probability, tree_leaves(outputs)))
            changed = next((what for what in before if before[what] != after[what]), None)
            self.obstacle = changed or _odd_value("takes", self.inputs) or _odd_value("returns", outputs)
        except Exception as error:
            self.obstacle = f"its batch could not be recorded: {first_line(error)}"
        return outputs


def _effects(model: nn.Module, inputs: Any) -> dict[str, Any]:
    marks = [mark for leaf in tree_leaves(inputs) for mark in state_of(leaf, 0)]
    return {
        "its forward pass communicates with other ranks": _collectives(),
        "its forward pass keeps state in attributes or variables": _python_state(model),
        "its forward pass changes its inputs": marks,
    }


def _is_a_probability(output: Any) -> bool:
    node = getattr(output, "grad_fn", None)
    while node and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return bool(node and node.name().startswith(("Sigmoid", "Softmax")))


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _odd_value(verb: str, values: Any) -> str | None:
    """Tensors in an unknown object could be neither copied nor cast. Transformers returns a cache that nobody reads."""
    kinds = (type(leaf).__name__ for leaf in tree_leaves(values) if not isinstance(leaf, _PLAIN))
    odd = next((kind for kind in kinds if verb == "takes" or not kind.endswith("Cache")), None)
    return odd and f"it {verb} an object of class {odd}"


def has_hooks(model: nn.Module) -> bool:
    kinds = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    tables = (getattr(each, kind, None) or {} for each in (*model.modules(), *model.parameters()) for kind in kinds)
    # Transformers adds this one with gradient checkpointing, and it keeps nothing.
    return any(
        getattr(hook, "__name__", "") != "make_inputs_require_grads" for each in tables for hook in each.values()
    )


def model_obstacles(model: nn.Module, recorded: RecordedCall, *, needs_eager_backward: bool) -> dict[str, str]:
    """By setting, why it must be left alone."""
    parts, weights = list(model.modules()), list(model.parameters())
    devices = {weight.device for weight in weights}
    of_all = {
        "the script has compiled it": any(map(is_compiled, parts)),
        "its weights are sharded or quantized": any(type(weight) is not nn.Parameter for weight in weights),
        "it is not on one CPU or CUDA device": len(devices) > 1 or devices.pop().type not in ("cpu", "cuda"),
        "it has hooks, which trials would call": has_hooks(model),
    }
    if reason := next((reason for reason, applies in of_all.items() if applies), recorded.obstacle):
        return dict.fromkeys(TUNED, reason)
    found = {}
    has_autocast = recorded.autocast or "_original_forward" in vars(model)  # Accelerate's is within a new forward
    if has_autocast or any(weight.dtype != torch.float32 for weight in weights):
        found["precision"] = "the script sets its own precision"
    if any(weight.ndim == 4 and not weight.is_contiguous() for weight in weights):
        found["channels_last"] = "the script sets its own memory format"
    if needs_eager_backward:
        found["compile"] = "the script differentiates a graph twice"
    return found


class TunedCall:
    """Calls a model in a variant, and returns what the untouched one would: fp32 in the contiguous format.

    Only the inputs become channels-last, and convolutions follow them. Weights in that format would break `view()`,
    safetensors, and the buckets that DDP has already built.
    """

    def __init__(self, model: nn.Module, variant: Variant, recorded: RecordedCall) -> None:
        self.variant, self.device = variant, next(model.parameters()).device
        self._is_half = variant.precision != "fp32"
        self._guards_probabilities = self._is_half and recorded.returns_probabilities
        self._compiled: dict[nn.Module, Callable[..., Any]] = {}
        if variant.compile:
            from torch._functorch import config

            compile_backward_early()
            if hasattr(config, "donated_buffer"):  # it would refuse a later retain_graph
                config.donated_buffer = False
            parts = parts_to_compile(model, "default")
            self._compiled = {part: torch.compile(part.forward, **options) for part, options in parts.items()}

    def __call__(
        self, model: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any], *, may_compile: bool = True
    ) -> Any:
        if self.variant.channels_last:
            arguments, options = tree_map_only(Tensor, _channels_last, (arguments, options))
        if self.variant.compile and may_compile:
            # A gradient penalty differentiates twice, and shows itself by an input that needs a gradient.
            tensors = (leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor))
            may_compile = not any(tensor.requires_grad for tensor in tensors)
        precision = autocast(self.device, self.variant) if self._is_half else nullcontext()
        guard = _ProbabilitiesInFp32() if self._guards_probabilities else nullcontext()
        with precision, guard, forwards_replaced(self._compiled if may_compile else {}):
            outputs = model._call_impl(*arguments, **options)
        if self._is_half:
            torch.clear_autocast_cache()  # within the script's own autocast(enabled=False), it would outlive the step
        return tree_map_only(Tensor, self._as_untouched, outputs)

    def _as_untouched(self, tensor: Tensor) -> Tensor:
        tensor = to_fp32(tensor) if self._is_half else tensor
        return tensor.contiguous() if self.variant.channels_last and tensor.layout == torch.strided else tensor


class _ProbabilitiesInFp32(TorchFunctionMode):
    """In bf16 a probability over 0.998 is 1, and its logarithm has no gradient. That shows long after any trial."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and getattr(func, "__name__", "") in ("sigmoid", "softmax"):
            args = to_fp32(args[0]), *args[1:]
        return func(*args, **kwargs or {})


def _rounded(tensor: Tensor) -> Tensor:
    return tensor.bfloat16().to(tensor.dtype) if tensor.is_floating_point() else tensor


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 and tensor.is_floating_point() else tensor


class ModelTrials:
    """The loss is the script's own code, so a trial compares the outputs and the gradients of a projection of them."""

    def __init__(self, model: nn.Module, recorded: RecordedCall) -> None:
        self._model, self._recorded = model, recorded
        self._device = next(model.parameters()).device
        self._calls: dict[Variant, TunedCall] = {}
        self._references: dict[bool, tuple[list[Tensor], Tensor]] = {}
        self._projections: dict[torch.Size, Tensor] = {}

    def call_for(self, variant: Variant) -> TunedCall:
        if variant not in self._calls:
            self._calls[variant] = TunedCall(self._model, variant, self._recorded)
        return self._calls[variant]

    def run(self, variant: Variant) -> Trial:
        try:
            if failure := self._disagreement(variant):
                return Trial(variant=variant, failure=failure)
            with state_kept(self._model, self._device, frozen=True), self._in_mode(evaluating=False):
                return Trial(variant=variant, step_seconds=median_seconds(partial(self._timed, variant)))
        except Exception as error:
            return Trial(variant=variant, failure=first_line(getattr(error, "inner_exception", error)))

    def _disagreement(self, variant: Variant) -> str | None:
        inputs = self._recorded.inputs
        errors = self._errors(variant, inputs, evaluating=False)
        if all(map(operator.le, errors, _MAX_ERRORS)):
            return None
        if all(map(math.isfinite, errors)):
            # Dropout draws other masks in another variant, and an untrained model's batch norm amplifies any rounding.
            errors = self._errors(variant, inputs, evaluating=True)
            noise = self._errors(UNTOUCHED, tree_map_only(Tensor, _rounded, inputs), evaluating=True)
            limits = [limit + min(limit, NOISE_FACTOR * own) for limit, own in zip(_MAX_ERRORS, noise, strict=True)]
            if all(map(operator.le, errors, limits)):
                return None
        return "its outputs differ by {:.2g}, and its gradients by {:.2g}".format(*errors)

    def _errors(self, variant: Variant, inputs: Any, *, evaluating: bool) -> tuple[float, float]:
        """Of the outputs and of the gradients, relative to the untouched model's on the script's batch."""
        if evaluating not in self._references:
            self._references[evaluating] = self._outcome(UNTOUCHED, self._recorded.inputs, evaluating=evaluating)
        if variant == UNTOUCHED and inputs is self._recorded.inputs:
            return 0, 0
        outputs, gradients = self._references[evaluating]
        own_outputs, own_gradients = self._outcome(variant, inputs, evaluating=evaluating)
        of_outputs = max(relative_error(own, theirs) for own, theirs in zip(own_outputs, outputs, strict=True))
        return of_outputs, relative_error(own_gradients, gradients)

    def _outcome(self, variant: Variant, inputs: Any, *, evaluating: bool) -> tuple[list[Tensor], Tensor]:
        with state_kept(self._model, self._device, frozen=True), self._in_mode(evaluating=evaluating):
            outputs, gradients = self._forward_backward(variant, inputs)
            dense = [each.to_dense() for each in gradients if each is not None]
            sampled = [some_of(each.detach()).double().cpu() for each in (*outputs, *dense)]
        return sampled[: len(outputs)], torch.cat(sampled[len(outputs) :])

    def _forward_backward(self, variant: Variant, inputs: Any) -> tuple[list[Tensor], tuple[Tensor | None, ...]]:
        """autograd.grad leaves the weights' own gradients alone, and so calls none of DDP's hooks."""
        with self._own_autocast():
            returned = tree_leaves(self.call_for(variant)(self._model, *inputs))
        outputs = [leaf for leaf in returned if isinstance(leaf, Tensor) and leaf.requires_grad]
        weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        return outputs, torch.autograd.grad(outputs, weights, list(map(self._projection, outputs)), allow_unused=True)

    def _own_autocast(self) -> Any:
        return torch.autocast(**self._recorded.autocast) if self._recorded.autocast else nullcontext()

    def _projection(self, output: Tensor) -> Tensor:
        if output.shape not in self._projections:
            generator = torch.Generator(output.device).manual_seed(0)
            drawn = torch.randn(output.shape, generator=generator, device=output.device)
            self._projections[output.shape] = drawn / math.sqrt(max(1, output.numel()))
        return self._projections[output.shape].to(output.dtype)

    def _timed(self, variant: Variant) -> float:
        synchronize = getattr(torch, self._device.type).synchronize
        synchronize(self._device)
        began = time.perf_counter()
        self._forward_backward(variant, self._recorded.inputs)
        synchronize(self._device)
        return time.perf_counter() - began

    @contextmanager
    def _in_mode(self, *, evaluating: bool) -> Iterator[None]:
        with ExitStack() as stack, torch.enable_grad():
            for part in self._model.modules() if evaluating else ():
                if isinstance(part, nn.RNNBase):  # cuDNN has no backward pass in evaluation mode
                    stack.callback(setattr, part, "dropout", part.dropout)
                    part.dropout = 0.0
                else:
                    stack.callback(setattr, part, "training", part.training)
                    part.training = False
            yield


def fused_step_failure(optimizer: Optimizer) -> str | None:
    """Steps copies of some weights with both kernels, from the script's real gradients and state."""
    try:
        error = relative_error(_update(optimizer, fused=True), _update(optimizer, fused=None))
    except Exception as failure:
        return first_line(failure)
    return None if error <= _MAX_UPDATE_ERROR else f"its update differs by {error:.2g}"


def _update(optimizer: Optimizer, *, fused: bool | None) -> Tensor:
    groups: list[dict[str, Any]] = []
    states: dict[Tensor, dict[str, Tensor]] = {}
    for group in optimizer.param_groups:
        copies = []
        for weight in islice((each for each in group["params"] if each.grad is not None), _WEIGHTS_PER_GROUP):
            copies.append(copy := nn.Parameter(some_of(weight.detach()).clone()))
            copy.grad = some_of(weight.grad).clone()
            state = {name: value for name, value in optimizer.state.get(weight, {}).items() if value is not None}
            states[copy] = {name: some_of(value).clone() for name, value in state.items() if name != "step"}
            if "step" in state:
                states[copy]["step"] = state["step"].to(weight.device if fused else "cpu", copy=True)
        options = {name: value for name, value in group.items() if name != "param_names"}
        # A warm-up's rate would be lost in the rounding.
        groups += [options | {"params": copies, "fused": fused, "lr": _TRIAL_LR}] if copies else []
    twin = type(optimizer)(groups)  # type: ignore[call-arg]
    twin.state.update(states)
    before = [weight.detach().clone() for weight in states]
    twin.step()
    return torch.cat([(weight.detach() - then).cpu() for weight, then in zip(states, before, strict=True)])
