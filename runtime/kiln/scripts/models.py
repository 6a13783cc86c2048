"""Finds a script's models from its optimizers, and gets between each model and its callers without changing it."""

import gc
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import wraps
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kiln.integrations.callback import never_failing
from kiln.launch.rank import script_hooks

Kind = TypeVar("Kind")

_SLOT = "_compiled_call_impl"
"""Where `Module.compile` puts what is called in a module's place. torch leaves it out of copies and pickles."""

_MOST_SEARCHES = 16
"""A search takes a tenth of a second, and some scripts build an optimizer for each sample."""
_STEPS_WATCHED = 64
_FIRST_FIELDS = 8
_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def instances_of(kind: type[Kind]) -> list[Kind]:
    # isinstance would ask each object for its class, at which some of torch's deprecated ones warn.
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def first_tensor(batch: Any, depth: int = 3) -> Tensor | None:
    if isinstance(batch, Tensor):
        return batch if batch.ndim and not batch.is_nested else None
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    for part in islice(parts, _FIRST_FIELDS if depth else 0):
        if (found := first_tensor(part, depth - 1)) is not None:
            return found
    return None


def is_compiled(module: nn.Module) -> bool:
    """By the script."""
    own = vars(module).get(_SLOT)
    return "_orig_mod" in module._modules or not (own is None or isinstance(own, Interceptor))


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class Interceptor:
    """Is called in a module's place. Unlike a hook or a new `forward`, it never reaches a checkpoint."""

    depth = 0
    """How many intercepted modules are being called."""

    def __init__(self, module: nn.Module, on_call: Callable[[Any], None]) -> None:
        self.module, self._on_call = weakref.ref(module), on_call
        self.is_outermost = False
        """Whether the script itself has called it to train."""
        self.call: Callable[..., Any] | None = None
        """Takes the module and its arguments, and replaces such calls."""
        vars(module)[_SLOT] = self

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        module = self.module()
        assert module is not None
        if torch.compiler.is_compiling() or Interceptor.depth or not script_hooks.are_on or torch.jit.is_tracing():
            return module._call_impl(*arguments, **options)
        Interceptor.depth += 1
        try:
            # A checkpointed block is called again in the backward pass, where no model is around it.
            if torch.is_grad_enabled() and (self.is_outermost or not is_in_backward()):
                self.is_outermost = True
                self._on_call((arguments, options))
                if self.call:
                    return self.call(module, arguments, options)
            return module._call_impl(*arguments, **options)
        finally:
            Interceptor.depth -= 1

    def __reduce__(self) -> tuple[Any, ...]:
        """It becomes None, for a class whose own `__getstate__` keeps it."""
        return type(None), ()

    def remove(self) -> None:
        if (module := self.module()) is not None and vars(module).get(_SLOT) is self:
            del vars(module)[_SLOT]


def keep_replicas_plain(module_class: Any) -> None:
    """DataParallel copies a module's attributes, and each replica's interceptor would call the original."""
    original = module_class._replicate_for_data_parallel

    @wraps(original)
    def replicate(module: nn.Module) -> nn.Module:
        replica = original(module)
        if isinstance(vars(replica).get(_SLOT), Interceptor):
            del vars(replica)[_SLOT]
        return replica

    module_class._replicate_for_data_parallel = replicate


@dataclass
class Found:
    """What is known of one optimizer."""

    steps: int = 0
    interceptors: list[Interceptor] = field(default_factory=list)
    """From its second step, only those of the outermost models."""


class ModelFinder:
    """After an optimizer's first step, every module that holds its weights is intercepted for one step."""

    def __init__(self, on_call: Callable[[Any], None], *, keeps_watching: bool) -> None:
        self.found: weakref.WeakKeyDictionary[Optimizer, Found] = weakref.WeakKeyDictionary()
        self._on_call, self._keeps_watching = never_failing(on_call), keeps_watching
        self._searches = 0

    def after_step(self, optimizer: Optimizer, *, is_needed: bool) -> list[nn.Module]:
        """After its first step, returns the modules that hold its weights."""
        found = self.found.get(optimizer) or self.found.setdefault(optimizer, Found())
        found.steps += 1
        if found.steps == 1 and self._searches < _MOST_SEARCHES:
            self._searches += 1
            modules = _holders_of(optimizer)
            if is_needed or self._keeps_watching:
                found.interceptors = [Interceptor(module, self._on_call) for module in _interceptable(modules)]
            return modules
        if found.steps == 2 or (found.steps == _STEPS_WATCHED and not self._keeps_watching):
            kept = [each for each in found.interceptors if each.is_outermost and found.steps == 2]
            for interceptor in set(found.interceptors) - set(kept):
                interceptor.remove()
            found.interceptors = kept
        return []


def _holders_of(optimizer: Optimizer) -> list[nn.Module]:
    weights = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    built = (module for module in instances_of(nn.Module) if "_modules" in vars(module))
    return [module for module in built if any(id(weight) in weights for weight in module.parameters())]


def _interceptable(modules: list[nn.Module]) -> Iterator[nn.Module]:
    """A wrapper is passed over for the model in it. Nothing is touched within what the script has compiled."""
    compiled = {id(part) for module in modules if is_compiled(module) for part in list(module.modules())[1:]}
    for module in modules:
        is_taken = id(module) in compiled or vars(module).get(_SLOT) is not None
        if not is_taken and not isinstance(module, (*_WRAPPERS, torch.jit.ScriptModule)):
            yield module
