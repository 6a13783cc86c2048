"""Where a run departs from its plan as it goes: tells of each change once, and keeps the plan true."""

from dataclasses import replace

from kiln.data.loading.worker_trial import ReaderTrial
from kiln.observe.events import Noted
from kiln.observe.stream import Stream
from kiln.plan import Choice
from kiln.plan.data_loading import TRIES_PROCESSES
from kiln.trainer.engine import Learner

IMAGES_FREED = "memory ran out with the images on the device"


class PlanChanges:
    def __init__(self, learner: Learner, stream: Stream) -> None:
        self.plan = learner.device.plan
        self._learner, self._stream = learner, stream

    def note(self, step: int) -> None:
        for message in self.catch_up(step):
            self._say(message)

    def catch_up(self, step: int) -> list[str]:
        learner, static, news = self._learner, self._learner.static_step, []
        if static and static.failure and self.plan.cuda_graphs.value:
            self.plan = replace(self.plan, cuda_graphs=Choice(False, static.failure))
            news.append(f"CUDA graphs are off from step {step}, and the steps run eagerly: {static.failure}")
        if learner.has_freed_images and self.plan.data_on_device.value:
            self.plan = replace(self.plan, data_on_device=Choice(False, IMAGES_FREED))
            news.append(f"memory ran out in step {step}, which went on without the images on the device")
        if (load := learner.load) != self.plan.load:
            if load.samples != self.plan.load.samples:
                self.plan = replace(self.plan, micro_batch_size=Choice(load.samples, "memory ran out with more"))
            if load != self.plan.load:
                self.plan = replace(self.plan, gradient_checkpointing=Choice(True, "memory ran out without it"))
            news.append(f"memory ran out in step {step}, which went on with {load}")
        return news

    def reader_trial(self) -> ReaderTrial | None:
        if self.plan.readers.reason != TRIES_PROCESSES:
            return None
        return ReaderTrial(in_flight=self.plan.workers.value + self.plan.prefetch.value, report=self._note_readers)

    def _note_readers(self, gain: float, processes_stay: bool) -> None:
        reason = f"processes measured {gain:.2f}× the speed of threads"
        self.plan = replace(self.plan, readers=Choice("processes" if processes_stay else "threads", reason))
        self._say(f"images are decoded in {self.plan.readers.value} from now on: {reason}")

    def _say(self, message: str) -> None:
        self._stream.emit(Noted(message=message))
