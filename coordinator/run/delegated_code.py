"""Keeps a job's code in another process, which ends as soon as the rounds can do without it.

Most jobs need their task only for the initial weights, and perhaps for `save` at the end. torch
and the model then take no memory while the rounds run.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import cast

from fedstride.coordinator.run.job_code import JobCode, Opened
from fedstride.coordinator.run.job_process import JobProcess


class DelegatedCode:
    """Its `code` has JobCode's methods, and calls each where it can be run."""

    def __init__(self, code: JobCode, start: Callable[[JobCode], JobProcess]) -> None:
        """`start` makes a process: one now, and another if the task is to save the model."""
        self._unopened, self._local, self._start = code, copy.copy(code), start
        self._process: JobProcess | None = start(code)
        self._is_killed = False
        self.code = cast(JobCode, self)

    def __getattr__(self, method: str) -> object:
        return getattr(self._process.code if self._process else self._local, method)

    def open(self) -> Opened:
        assert self._process
        opened = self._opened = self._process.code.open()
        if not opened.needs_code:
            self.close()
            self._local.take_over(opened)
        return opened

    def save(self, model: Path, personal: Path | None, folder: Path) -> None:
        if not self._process:
            self._process = self._start(self._unopened)
            if self._is_killed:
                self._process.kill()
            self._process.code.open_to_save(self._opened)
        self._process.code.save(model, personal, folder)

    def kill(self) -> None:
        """Ends the process, and any later one. Another thread may call it."""
        self._is_killed = True
        if process := self._process:
            with suppress(ValueError):  # it has just been closed
                process.kill()

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.close()
