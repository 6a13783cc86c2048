"""Writes TensorBoard's event files. Runs in the forwarder's process."""

import time
from pathlib import Path

from kiln.observe.event_log import Record
from kiln.observe.forwarding.follow import follow, scalars_of
from kiln.run_files import TENSORBOARD_SUFFIX


def forward(events: str, offset: int, home: str, resumed_step: int) -> None:
    # The steps after the checkpoint are repeated, and the last one sent may lack its validation.
    follow("TensorBoard", Path(events), offset, Path(home), lambda sent: _Board(home, min(resumed_step + 1, sent)))


class _Board:
    def __init__(self, home: str, first_step: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self.first_step, self._event = first_step, event_pb2.Event
        self._writer = EventFileWriter(home, filename_suffix=TENSORBOARD_SUFFIX)
        # It tells a reader to forget the earlier files' steps from here on.
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._writer.add_event(self._event(wall_time=time.time(), step=first_step, session_log=restart))

    def send(self, record: Record) -> None:
        if scalars := scalars_of(record):
            event = self._event(wall_time=record["time"], step=record["step"])
            for tag, value in scalars.items():
                event.summary.value.add(tag=tag, simple_value=value)
            self._writer.add_event(event)

    def flush(self) -> None:
        self._writer.flush()

    def finish(self) -> None:
        self._writer.close()
