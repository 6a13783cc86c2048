"""Steps on two GPUs, in one launch: `torchrun -m tests.gpu.ranks FOLDER CASE…` writes each case as JSON."""

import copy
import gc
import json
import sys
import warnings
from pathlib import Path
from tempfile import mkdtemp

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from kiln.checkpoints.store import Checkpoint, pack
from kiln.data.loader import read_batch
from kiln.data.sampler import BatchIndexes
from kiln.launch.rank import share_of_machine
from kiln.observe.events import Stream
from kiln.plan import Measurements, Workload, make_plan
from kiln.settings import Settings
from kiln.system.machine import probe
from kiln.tasks.builtin import open_task
from kiln.trainer import fsdp as sharded
from kiln.trainer.device import Device
from kiln.trainer.distributed import init_strategy
from kiln.trainer.engine import Engine
from kiln.trainer.planner import probe_memory
from kiln.trainer.progress import CheckpointManager, MetricsLogger
from tests.runtime.chat import chat_model, turns, write_rows
from tests.runtime.toy import PlainDescent, Toy

MACHINE = share_of_machine(probe(), "auto")
STRATEGY = init_strategy()
FOLDER = Path(sys.argv[1], str(STRATEGY.rank))
BATCH = 4


class Traffic(TorchDispatchMode):
    """Adds up the unsharded side of each of FSDP's collectives."""

    bytes = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator in (torch.ops.c10d._allgather_base_.default, torch.ops.c10d._reduce_scatter_base_.default):
            self.bytes += max(arguments[0].nbytes, arguments[1].nbytes)
        return operator(*arguments, **options or {})


def engine_of(task, model, *, fsdp, **given):
    settings = Settings(fsdp=fsdp, channels_last=False, **given)
    plan = make_plan(MACHINE, settings, Measurements(workload=Workload(batch_size=BATCH)))
    strategy = copy.copy(STRATEGY)
    strategy.sharded = fsdp
    return Engine(task, model, Device(plan), plan.variant, lr=1e-3, strategy=strategy)


def own_draws():
    return BatchIndexes.of(list(range(STRATEGY.rank * BATCH, (STRATEGY.rank + 1) * BATCH)))


def own_batch(task):
    return read_batch(task.train_set, own_draws())


def gradients(task, *, fsdp, **given):
    torch.manual_seed(0)
    engine = engine_of(task, task.build_model(), fsdp=fsdp, **given)
    engine.forward_backward(own_batch(task))
    found = [weight.grad for weight in engine.model.parameters() if weight.requires_grad]
    return torch.cat([(each.full_tensor() if fsdp else each).flatten().cpu() for each in found])


def against_ddp(task, **given):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        own = gradients(task, fsdp=True, **given)
    replicated = gradients(task, fsdp=False, **given)
    error = ((own - replicated).norm() / replicated.norm()).item()
    return {"error": error, "warnings": [str(each.message) for each in said if "FSDP" in str(each.message)]}


def chat_task(*, fsdp=False, sizes=None, **given):
    model = STRATEGY.run_on_rank_zero(lambda: chat_model(Path(mkdtemp(dir=FOLDER)), dtype="bfloat16", **sizes or {}))
    data = write_rows(FOLDER / "chats.jsonl", [{"messages": turns(f"{number}?", "yes")} for number in range(20)])
    return open_task(Settings(data=data, model=model, cache=FOLDER / "cache", fsdp=fsdp, **given), None, MACHINE)[0]


def chat_gradients():
    return against_ddp(chat_task())


def lora_gradients():
    return against_ddp(chat_task(lora=True))


class InPlace(PlainDescent):
    """A linear layer gives a view for an input of three dimensions, and the ReLU then changes it in place."""

    def build_model(self):
        layers = [nn.Flatten(2), nn.Linear(16, 16), nn.ReLU(inplace=True), nn.Linear(16, 4), nn.ReLU(inplace=True)]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 2))


def in_place_gradients():
    return against_ddp(InPlace(), precision="fp32")


class Normed(PlainDescent):
    def build_model(self):
        block = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Tanh())
        return nn.Sequential(block, nn.BatchNorm2d(8), nn.Flatten(), nn.LayerNorm(32), nn.Linear(32, 2))


def batch_norm_gradients():
    return against_ddp(Normed())


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleDict({"0": nn.Linear(128, 2), "1": nn.Linear(128, 2)})

    def forward(self, points):
        return self.branches[str(STRATEGY.rank)](points.flatten(1))


class Branching(PlainDescent):
    def build_model(self):
        return Forked()


def branch_gradients():
    return against_ddp(Branching(), precision="fp32")


def sharded_step():
    """Of a model whose weights are much larger than its activations."""
    task = chat_task(fsdp=True, sizes={"hidden_size": 100, "intermediate_size": 1000, "num_hidden_layers": 12})
    engine = engine_of(task, task.build_model(), fsdp=True)
    parameters, batch = sum(weight.numel() for weight in engine.model.parameters()), own_batch(task)
    kept = {}

    def note(tensor):
        kept[id(tensor.untyped_storage())] = tensor.untyped_storage(), tensor.shape
        return tensor

    def after_forward(*_):
        held.append(sum(storage.nbytes() for storage, shape in kept.values() if sorted(shape) == [100, 1000]))

    held = []
    engine.model.register_forward_hook(after_forward)
    with Traffic() as traffic, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        engine.forward_backward(batch)
    return {"moved": traffic.bytes / parameters, "unsharded_copies": max(held) / parameters}


class Wide(Toy):
    def build_model(self):
        uneven = [nn.Linear(512, 3), nn.Linear(3, 1), nn.Linear(1, 2)]  # a single row leaves one rank no shard
        return nn.Sequential(nn.Flatten(), nn.Linear(128, 512), *(nn.Linear(512, 512) for _ in range(16)), *uneven)


def resumed_shards():
    task, log = Wide(), MetricsLogger(Stream([]))
    first = engine_of(task, task.build_model(), fsdp=True)
    first.step(own_batch(task), 1e-3)
    whole = sharded.gather(first.model, first.optimizer, frozen=True)
    (weights, optimizer), tensors = STRATEGY.run_on_rank_zero(lambda: whole), {}
    state = {"optimizer": pack(optimizer, tensors), "scaler": {}}
    snapshot = Checkpoint(step=1, tensors={"model": weights, "optimizer": tensors}, state=state, score=None)
    second = engine_of(task, task.build_model(), fsdp=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    CheckpointManager(second, log, None, dict).restore(snapshot, with_new_settings=False)
    added = torch.cuda.max_memory_allocated() - before
    for engine in first, second:
        engine.step(own_batch(task), 1e-3)
    pairs = list(zip(first.model.parameters(), second.model.parameters(), strict=True))
    return {
        "equal": all(STRATEGY.all_gather(all(torch.equal(one.to_local(), other.to_local()) for one, other in pairs))),
        "bytes_per_own_parameter": added / sum(weight.to_local().numel() for weight, _ in pairs),
    }


def probe_against_ddp():
    task = Wide()
    model, settings = task.build_model(), Settings(precision="fp32", gradient_checkpointing=False)
    known = probe_memory(task, model, own_draws(), MACHINE, settings, Measurements(workload=Workload(batch_size=BATCH)))
    (peak,) = (each.peak_bytes for each in known.probes if each.micro_batch.samples == 2)
    engine = engine_of(task, model, fsdp=False, precision="fp32", micro_batch_size=2)
    engine.step(own_batch(task), 1e-3)
    torch.cuda.reset_peak_memory_stats()
    engine.step(own_batch(task), 1e-3)
    return {"ratio": peak / torch.cuda.max_memory_allocated()}


def compiled_blocks():
    task = chat_task(fsdp=True, sizes={"num_hidden_layers": 6})
    eager = gradients(task, fsdp=True)
    task = chat_task(fsdp=True, sizes={"num_hidden_layers": 6})
    compiled = gradients(task, fsdp=True, compile=True, gradient_checkpointing=True)
    counters = torch._dynamo.utils.counters
    return {
        "error": ((compiled - eager).norm() / eager.norm()).item(),
        "graphs": counters["stats"]["unique_graphs"],
        "graph_breaks": list(counters["graph_break"]),
    }


if __name__ == "__main__":
    FOLDER.mkdir()
    for case in sys.argv[2:]:
        try:
            result = globals()[case]()
        except RuntimeError as error:  # on both ranks, so that the other cases still run
            result = {"failure": str(error)}
        (FOLDER / f"{case}.json").write_text(json.dumps(result))
        gc.collect()
