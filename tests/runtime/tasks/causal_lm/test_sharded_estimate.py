"""The estimate on several GPUs, from a config alone. benchmarks/counts compares it with the allocator's peak."""

from dataclasses import replace

import pytest
import transformers

from kiln.errors import InputError
from kiln.plan import Measurements, Workload, make_plan
from kiln.system.machine import Gpu
from kiln.tasks.builtin import open_task
from kiln.trainer.planner import probe_memory
from tests.runtime.chat import byte_tokenizer, turns, write_rows
from tests.runtime.training import CPU

_FIELDS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
_QWEN = {"3B": (2048, 11008, 36, 16, 2), "7B": (3584, 18944, 28, 28, 4), "32B": (5120, 27648, 64, 40, 8)}


def open_on(chats, size, ranks, gibibytes=79, **flags):
    folder = chats.data.with_name(size)
    transformers.Qwen2Config(**dict(zip(_FIELDS, _QWEN[size], strict=True)), dtype="bfloat16").save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    write_rows(chats.data, [{"messages": turns(f"{number}?", "yes " * 950)} for number in range(12)])
    gpu = Gpu(name="GPU", uuid="GPU-0", capability=(8, 0), total_bytes=gibibytes << 30, free_bytes=gibibytes << 30)
    machine = replace(CPU, gpus=(gpu,), ranks=ranks)
    settings = replace(chats, model=str(folder), precision=None, max_length=3840, **flags)
    return *open_task(settings, None, machine), machine


@pytest.mark.parametrize(("gibibytes", "samples", "checkpointing"), [(79, 1, False), (139, 3, False), (44, 4, True)])
def test_a_sharded_run_starts_with_a_micro_batch_that_fits(chats, gibibytes, samples, checkpointing):
    task, settings, machine = open_on(chats, "7B", 8, gibibytes, fsdp=True)
    known = probe_memory(task, None, None, machine, settings, Measurements(workload=Workload(batch_size=8)))
    load = make_plan(machine, settings, known).micro_batch
    assert (load.samples, load.checkpointing) == (samples, checkpointing)


def test_fsdp_is_advised_only_where_the_gathered_weights_fit_too(chats):
    with pytest.raises(InputError, match=r"add --fsdp \(about 2\d GiB\)"):
        open_on(chats, "7B", 8)
    with pytest.raises(InputError, match="add --lora --fsdp") as refusal:
        open_on(chats, "32B", 8)  # its shards alone take 61 GiB
    assert "add --fsdp" not in refusal.value.fix


def test_ddps_buckets_count(chats):
    open_on(chats, "3B", 1, 64)
    with pytest.raises(InputError, match="add --fsdp"):
        open_on(chats, "3B", 2, 64)
