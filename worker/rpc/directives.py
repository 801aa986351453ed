"""The coordinator's latest directive, passed from the link's thread to the one that trains."""

import threading
from collections.abc import Callable

from fedstride.common.errors import FedstrideError
from fedstride.proto import federation_pb2 as pb


class Withdrawn(FedstrideError):
    """The coordinator no longer wants what this worker is doing."""


class Directive:
    def __init__(self, run_info: pb.RunInfo, message: pb.Directive, inline_blob: bytes) -> None:
        self.run_info, self.message, self.inline_blob = run_info, message, inline_blob
        self._withdrawn = threading.Event()
        self._interrupt: Callable[[], object] = lambda: None

    @property
    def assignment(self) -> pb.Assignment:
        """Its assignment or, in an End, the one that brings the run's result."""
        message = self.message
        return message.end.result if message.HasField("end") else message.assignment

    @property
    def is_withdrawn(self) -> bool:
        return self._withdrawn.is_set()

    def check(self) -> None:
        if self._withdrawn.is_set():
            raise Withdrawn

    def pause(self, seconds: float) -> None:
        self._withdrawn.wait(seconds)
        self.check()

    def on_withdrawal(self, interrupt: Callable[[], object]) -> None:
        self._interrupt = interrupt
        if self._withdrawn.is_set():
            interrupt()

    def withdraw(self) -> None:
        self._withdrawn.set()
        self._interrupt()


class Directives:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._latest: Directive | None = None
        self._is_new = False
        self.failure: BaseException | None = None

    def post(self, run_info: pb.RunInfo, message: pb.Directive) -> None:
        """Replace the latest directive. The same one again does not disturb the work on it."""
        inline_blob = message.inline_blob
        message.ClearField("inline_blob")
        with self._changed:
            latest = self._latest
            if not latest or (latest.message, latest.run_info) != (message, run_info):
                self._latest = Directive(run_info, message, inline_blob)
                if latest:
                    latest.withdraw()
            self._is_new = True
            self._changed.notify()

    def fail(self, failure: BaseException) -> None:
        with self._changed:
            self.failure = failure
            if self._latest:
                self._latest.withdraw()
            self._changed.notify()

    def untaken(self) -> Directive | None:
        return self._latest if self._is_new else None

    def take(self, timeout: float | None = None) -> Directive | None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._is_new or self.failure, timeout):
                return None
            if self.failure:
                raise self.failure
            self._is_new = False
            return self._latest
