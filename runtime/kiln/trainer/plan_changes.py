"""Changes to the plan during a run: reports each one once, and keeps the plan up to date."""

from dataclasses import replace

from kiln.data.loading.worker_trial import WorkerTrial
from kiln.observe.events import Noted
from kiln.observe.stream import Stream
from kiln.plan import Choice
from kiln.plan.data_loading import TRIES_PROCESSES
from kiln.trainer.engine import Engine

IMAGES_FREED = "memory ran out with the images on the device"


class PlanChanges:
    def __init__(self, engine: Engine, stream: Stream) -> None:
        self.plan = engine.device.plan
        self._engine, self._stream = engine, stream

    def note(self, step: int) -> None:
        for message in self.catch_up(step):
            self._say(message)

    def catch_up(self, step: int) -> list[str]:
        engine, graph_step, messages = self._engine, self._engine.graph_step, []
        if graph_step and graph_step.failure and self.plan.cuda_graphs.value:
            self.plan = replace(self.plan, cuda_graphs=Choice(False, graph_step.failure))
            messages.append(
                f"CUDA graphs are off from step {step}, and the steps run in eager mode: {graph_step.failure}"
            )
        if engine.has_freed_images and self.plan.data_on_device.value:
            self.plan = replace(self.plan, data_on_device=Choice(False, IMAGES_FREED))
            messages.append(f"memory ran out in step {step}, which was retried without the images on the device")
        if (load := engine.micro_batch) != self.plan.load:
            if load.samples != self.plan.load.samples:
                self.plan = replace(
                    self.plan, micro_batch_size=Choice(load.samples, "memory ran out with larger micro-batches")
                )
            if load != self.plan.load:
                self.plan = replace(self.plan, gradient_checkpointing=Choice(True, "memory ran out without it"))
            messages.append(f"memory ran out in step {step}, which was retried with {load}")
        return messages

    def worker_trial(self) -> WorkerTrial | None:
        if self.plan.readers.reason != TRIES_PROCESSES:
            return None
        return WorkerTrial(in_flight=self.plan.workers.value + self.plan.prefetch.value, report=self._note_workers)

    def _note_workers(self, gain: float, processes_stay: bool) -> None:
        reason = f"processes measured {gain:.2f}× the speed of threads"
        self.plan = replace(self.plan, readers=Choice("processes" if processes_stay else "threads", reason))
        self._say(f"images are decoded in worker {self.plan.readers.value} from now on: {reason}")

    def _say(self, message: str) -> None:
        self._stream.emit(Noted(message=message))
