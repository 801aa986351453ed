"""Runs a job's own code in a process of its own, so that no fault in it harms the coordinator."""

import io
import multiprocessing
import os
import pickle
import sys
import threading
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, cast

from fedstride.common import allocator, logs, shutdown
from fedstride.common.errors import CodeFailure, Halted, describe, traceback_of
from fedstride.coordinator.run.job_code import JobCode

# The server imports torch once, and forks a process for each job. This one has gRPC's threads.
_PRELOADED = [__name__, "fedstride.coordinator.run.task_host"]


def start_server() -> None:
    """Begin to import torch now, so that the first job need not wait for it."""
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload(_PRELOADED)
    forkserver.ensure_running()


class JobProcess:
    """Its `code` has JobCode's methods, and calls them in the process."""

    def __init__(self, code: JobCode, folder: Path, name: str, method: str = "forkserver") -> None:
        """The process works in `folder`, so that the task finds its files by relative paths."""
        context: Any = multiprocessing.get_context(method)
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(code, folder, name, theirs))
        self._process.start()
        theirs.close()
        self.code = cast(JobCode, _Remote(self))

    def call(self, method: str, *arguments: object) -> Any:
        try:
            # Not `send`: if the pipe has broken, freeing its buffer later prints a traceback.
            self._pipe.send_bytes(pickle.dumps((method, arguments)))
            # With a timeout: the DataLoader processes of a killed one hold its pipe open.
            while not self._pipe.poll(0.5):
                if not self._process.is_alive():
                    raise EOFError
            result, failure = self._pipe.recv()
        except EOFError, ConnectionError:
            if shutdown.stopping.is_set():  # wait for the exit: a stop must not fail the job
                threading.Event().wait()
            self._process.join()
            how = shutdown.describe_exit(self._process.exitcode)
            raise CodeFailure(f"The process that runs the job's code {how}.") from None
        if failure:
            raise failure
        return result

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.join()
        self._process.close()
        self._pipe.close()


class _Remote:
    def __init__(self, process: JobProcess) -> None:
        self._process = process

    def __getattr__(self, method: str) -> object:
        return partial(self._process.call, method)


def _serve(code: JobCode, folder: Path, name: str, pipe: Connection) -> None:
    logs.start_logging(name)
    shutdown.exit_on_signals(with_parent=True)
    shutdown.on_signal(partial(logs.log.setLevel, "ERROR"))
    allocator.reuse_freed_buffers()
    os.chdir(folder)
    if isinstance(sys.stdout, io.TextIOWrapper):  # this process ends by a kill, with no flush
        sys.stdout.reconfigure(line_buffering=True)
    multiprocessing.set_start_method(None, force=True)  # so that a DataLoader's is the usual one
    while True:
        try:
            method, arguments = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((getattr(code, method)(*arguments), None))
        except Halted as halt:
            pipe.send((None, halt))
        except Exception as error:
            pipe.send((None, CodeFailure(describe(error), traceback_of(error))))
