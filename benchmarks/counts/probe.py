"""Runs a contender for some steps, and writes each one's counts: `python -m benchmarks.counts.probe STEPS MODULE …`.

It runs on the emulator. The contender plans its whole run, and is then ended early, so that it chooses what it would.
"""

import json
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import cuda_emulator
import torch
import torch._inductor.config

REPORT = Path("counts.json")


class Probe:
    def __init__(self, steps: int) -> None:
        self.report: dict = {"steps": []}
        self._steps = steps
        self.start()

    def start(self) -> None:
        self._before, self._ooms = cuda_emulator.counts(), torch.cuda.memory_stats().get("num_ooms", 0)

    def step_ends(self, **more: int) -> None:
        now, memory = cuda_emulator.counts(), torch.cuda.memory_stats()
        step = (now - self._before)._asdict() | more | {"ooms": memory["num_ooms"] - self._ooms}
        step |= {"peak": memory["allocated_bytes.all.peak"], "reserved": memory["reserved_bytes.all.peak"]}
        self.report["steps"].append(step)
        self.start()
        if len(self.report["steps"]) == self._steps:
            self._end()

    def _end(self) -> None:
        if os.environ.get("RANK", "0") == "0":
            REPORT.write_text(json.dumps(self.report))
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        for child in multiprocessing.active_children():
            child.kill()
        os._exit(0)


def watch_train(probe: Probe) -> None:
    """From the loop's start, since the trials before it take steps too."""
    from kiln.trainer import trainer

    train = trainer.train

    def watched_train(engine, schedule, **others):
        take_step, forward, passes = engine.step, engine.task.forward, []

        def step(batch, lr):
            loss = take_step(batch, lr)
            validated = schedule.validates_after(len(probe.report["steps"]))
            probe.step_ends(tokens=batch.tokens, passes=len(passes), follows_validation=validated)
            passes.clear()
            return loss

        def counted_forward(*arguments):
            passes.append(None)
            return forward(*arguments)

        engine.step = step
        if engine.strategy.sharded:
            engine.task.forward = counted_forward
        plan = {name: vars(choice) for name, choice in engine.device.plan.choices().items()}
        probe.report["summary"] = {"plan": plan, "train_samples": len(engine.task.train_set), "steps": schedule.steps}
        probe.report["parameters"] = sum(weight.numel() for weight in engine.model.parameters())
        micro_batch = engine.micro_batch
        if estimate := engine.task.estimate_peak_memory(micro_batch.samples, checkpointing=micro_batch.checkpointing):
            probe.report["estimate"] = estimate
        torch.cuda.reset_peak_memory_stats()
        probe.start()
        train(engine, schedule, **others)

    trainer.train = watched_train


def watch_peer(probe: Probe) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(lambda *_: probe.step_ends())
    torch.cuda.synchronize = lambda *_: None  # the speed benchmarks' stopwatch calls it; the peers themselves do not


def main() -> None:
    _, steps, *sys.argv[:] = sys.argv
    # Launches are the same whichever block size wins, and each candidate takes as long to compile.
    torch._inductor.config.triton.autotune_pointwise = False
    torch._inductor.config.compile_threads = 1
    (watch_train if sys.argv[0] == "kiln" else watch_peer)(Probe(int(steps)))
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
