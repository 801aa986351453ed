"""Each round's figures as TensorBoard events, in the state folder."""

import time
from pathlib import Path

from fedstride.common.errors import requiring_extra
from fedstride.common.logs import plain
from fedstride.common.storage import files
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.run.metrics import Line
from fedstride.monitor.figures import round_figures, start_time

with requiring_extra("tensorboard"):
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.summary.writer.record_writer import RecordWriter

_NAME = "events.out.tfevents.{}.fedstride"


class Events:
    def __init__(self, state: CoordinatorFolder) -> None:
        self._state = state
        self._path: Path | None = None
        self._clock = 0.0

    def add(self, line: Line) -> None:
        if not self._path:
            self._begin()
        self._clock += line.seconds
        event = Event(step=line.round)
        for tag, value in round_figures(line).items():
            event.summary.value.add(tag=plain(tag), simple_value=value)
        self._write(event)

    def _begin(self) -> None:
        """Replaces the file of an earlier start, which may hold abandoned rounds."""
        folder = files.make_folder(self._state.path / "tensorboard")
        for earlier in folder.glob(_NAME.format("*")):
            if earlier.stat().st_size:
                earlier.write_bytes(b"")  # a TensorBoard gets stuck if the file that it is on goes
            else:
                earlier.unlink()
        self._path = folder / _NAME.format(time.time_ns())  # a TensorBoard moves on to later names
        self._clock = start_time(self._state)
        self._write(Event(file_version="brain.Event:2"))
        # So that a TensorBoard which is already running forgets what it has read.
        self._write(Event(step=0, session_log=SessionLog(status=SessionLog.START)))

    def _write(self, event: Event) -> None:
        assert self._path
        event.wall_time = self._clock
        with files.open_private(self._path, "ab") as file:
            RecordWriter(file).write(event.SerializeToString())
