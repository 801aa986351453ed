"""Exports a run to MLflow from a process of its own, which reads the state folder.

So no round waits for the store or for MLflow's import, and a killed run still gets its status.
The command sends that process MLflow's name for each status, and gets warnings back.
"""

import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from fedstride.common import shutdown
from fedstride.common.errors import describe, requiring_extra
from fedstride.common.logs import log
from fedstride.common.storage import files
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.status import Status

END_SECONDS = 15  # for the store, once the run has ended
_SIGNAL_SECONDS = 2  # the same, after Ctrl-C or SIGTERM
_INTERVAL, _LONGEST_INTERVAL = 1, 60  # seconds between exports, and between failed ones
# It ignores the signals that stop a run, so that it can record the stop.
_PROGRAM = (
    "import signal, sys; descriptor, state, *sys.path[:] = sys.argv[1:]; "
    "signal.signal(signal.SIGINT, signal.SIG_IGN); signal.signal(signal.SIGTERM, signal.SIG_IGN); "
    f"from {__name__} import main; main(int(descriptor), state)"
)


@contextmanager
def exporting(state: CoordinatorFolder, uri: str) -> Iterator[Callable[[Status], None]]:
    """Yields the monitor, which a child process may call. The block's outcome is the run's."""
    with requiring_extra("mlflow"):
        if not find_spec("mlflow"):
            raise ModuleNotFoundError(name="mlflow")
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-Pc", _PROGRAM, str(theirs.fileno()), state.path, *sys.path],
            pass_fds=[theirs.fileno()],
            env=os.environ | {"MLFLOW_TRACKING_URI": uri},  # not an argument: it may hold a secret
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
    monitor = _Monitor(ours)

    def end(status: str, seconds: float) -> None:
        _send(ours, status)
        with suppress(subprocess.TimeoutExpired):
            process.wait(seconds)

    shutdown.on_signal(lambda: end("KILLED", _SIGNAL_SECONDS))
    status = "FAILED"
    try:
        yield monitor
        status = "FINISHED"
    finally:
        if not shutdown.stopping.is_set():  # or else the signal's own thread ends it
            end(status, END_SECONDS)
            process.kill()
            monitor.log_warnings()
            if process.wait():
                log.warning("MLflow lacks the end of this run; the same command sends the rest")
            ours.close()


class _Monitor:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._has_begun = connection, False

    def __call__(self, _: Status) -> None:
        if not self._has_begun:
            _send(self._connection, "RUNNING")
            self._has_begun = True
        self.log_warnings()

    def log_warnings(self) -> None:
        with suppress(EOFError, OSError):
            while self._connection.poll():
                log.warning("%s", self._connection.recv_bytes().decode())


def main(descriptor: int, folder: str) -> None:
    """The exporting process. It exits with 1 unless MLflow has the whole run."""
    connection, state = Connection(descriptor), CoordinatorFolder(Path(folder).absolute())
    if _receive(connection) != "RUNNING":  # the command ended before it had opened the run
        return
    ending: Future[str] = Future()

    def await_end() -> None:
        ending.set_result(_receive(connection))
        signal.alarm(END_SECONDS + 1)  # ends this process, even if the command has been killed

    threading.Thread(target=await_end, daemon=True).start()
    with files.exclusively(state.path / "mlflow.lock"):  # a killed start's process may be at work
        is_whole = _export(state, ending, connection)
    os._exit(0 if is_whole else 1)  # at once, since unloading MLflow is slow


def _export(state: CoordinatorFolder, ending: Future[str], connection: Connection) -> bool:
    """Exports until the run has ended, and starts over after a failure. Says if all was sent."""
    run, interval, has_warned = None, _INTERVAL, False
    while True:
        try:
            from fedstride.monitor.mlflow import MlflowRun

            run = run or MlflowRun(state, os.environ["MLFLOW_TRACKING_URI"])
            if ending.done():
                run.end(ending.result())
                return True
            run.update()
            interval = _INTERVAL
        except Exception as error:
            if not has_warned:
                reason = re.sub(r"://[^/\s]*@", "://", describe(error))  # without any password
                _send(connection, f"the run goes on without MLflow for now: {reason[:1000]}")
            if ending.done():
                return False
            run, interval, has_warned = None, min(2 * interval, _LONGEST_INTERVAL), True
        wait([ending], interval)


def _send(connection: Connection, text: str) -> None:
    with suppress(OSError):  # the other process has gone
        connection.send_bytes(text.encode(errors="replace"))


def _receive(connection: Connection) -> str:
    with suppress(EOFError, OSError):
        return connection.recv_bytes().decode()
    return "KILLED"
