"""Records a step's operators, to tell on any device whether a CUDA graph could replay it."""

import random
import warnings
from collections.abc import Callable
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_READ_BACK_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READ_BACK_METHODS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_MAX_CONSTANTS_COMPARED = 1024
_Recording = list[tuple[str, list[object]]]


class StepRecorder:
    """Takes the place of a capture: each step that would be replayed is run, and recorded."""

    def __init__(self, device: torch.device) -> None:
        self.graphs: list[list[_Recording]] = []
        """For each graph, a recording of each step that would have replayed it."""
        self.recording: _Recording = []
        self._device = device
        self._faults: list[str] = []
        self._seeds: dict[int, Tensor] = {}

    def warm_up(self, step: Callable[[], None]) -> None:
        step()

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        recordings: list[_Recording] = []
        self.graphs.append(recordings)

        def record() -> None:
            self.recording = []
            recordings.append(self.recording)
            before = _host_random_state()
            with _Methods(self._faults.append), _Operators(self._note, self._faults.append, self._device):
                step()
            if _host_random_state() != before:
                self._faults.append("the step draws random numbers in Python or numpy")

        return record

    def obstacle(self) -> str | None:
        """Why a replay would be wrong. It takes two recorded steps, which differ in all that can differ."""
        if self._faults:
            return self._faults[0]
        compared = (zip_longest(first, later) for first, *others in self.graphs for later in others)
        for one, other in chain.from_iterable(compared):
            if not one or not other or one[0] != other[0]:
                return "the step runs different operators from batch to batch"
            if one != other:
                return f"a Python value that is given to {one[0]} changes from step to step"
        return None

    def _note(self, operator: Any, arguments: list[Any], result: Any) -> None:
        name, tensors = str(operator), [each for each in (*arguments, *tree_leaves(result)) if torch.is_tensor(each)]
        is_plain_index = name == "aten.index.Tensor" and all(each.dtype != torch.bool for each in tensors[1:-1])
        if _READ_BACK_TAGS & set(operator.tags) and not is_plain_index:
            self._faults.append(f"the step reads a value back from the device, in {name}")
        # An empty tensor holds nothing that a replay could miss. Up to torch 2.10 at least, checkpoint() makes one.
        on_host = [each for each in tensors if each.device.type != self._device.type and each.numel()]
        if "_attention" in name:  # its dropout seed is on the host, except in a capture
            self._seeds |= {each.data_ptr(): each for each in on_host}
        on_host = [each for each in on_host if each.data_ptr() not in self._seeds]
        is_constant = name == "aten.lift_fresh.default"
        if self._device.type != "cpu" and (
            any(each.ndim for each in on_host) or (is_constant and result.device.type != "cpu")
        ):
            self._faults.append(f"the step uses a CPU tensor, in {name}")
        # A graph keeps the value of a Python number, and of a tensor that is made from one.
        fixed = [each for each in (tensors if is_constant else on_host) if each.numel() <= _MAX_CONSTANTS_COMPARED]
        described = [(each.shape, each.dtype) if torch.is_tensor(each) else repr(each) for each in arguments]
        self.recording.append((name, [*described, *(repr(Tensor.tolist(each)) for each in fixed)]))


class _Operators(TorchDispatchMode):
    def __init__(
        self, note: Callable[[Any, list[Any], Any], None], fault: Callable[[str], None], device: torch.device
    ) -> None:
        super().__init__()
        self._note, self._fault, self._is_cuda = note, fault, device.type == "cuda"
        if self._is_cuda:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # its first use warns that it is a prototype
                torch.cuda.set_sync_debug_mode(torch.cuda.get_sync_debug_mode())

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Some kernels wait for the device within, and only on some GPUs. No tag says so."""
        if not self._is_cuda:
            return func(*args, **kwargs)
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
        finally:
            torch.cuda.set_sync_debug_mode(before)
        self._fault(f"the step waits for the GPU, in {func}")
        return func(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._run(func, args, kwargs or {})
        if func.namespace != "profiler":
            with torch._C.DisableTorchFunction():
                self._note(func, tree_leaves((args, kwargs)), result)
        return result


class _Methods(TorchFunctionMode):
    """Catches the read-back methods, which dispatch no operator on a CPU."""

    def __init__(self, fault: Callable[[str], None]) -> None:
        super().__init__()
        self._fault = fault

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READ_BACK_METHODS:
            self._fault(f"the step reads a value back from the device, in {func.__name__}()")
        return func(*args, **kwargs or {})


def _host_random_state() -> tuple[object, ...]:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), bytes(np.asarray(keys)), position
