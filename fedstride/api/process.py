"""Runs a command in a fresh interpreter, shows its progress, and raises its failure.

The caller is never forked: its threads, event loop or GPU would be broken in the copy.
"""

import codecs
import json
import os
import pickle
import selectors
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import click

from fedstride.cli import train
from fedstride.common import logs, shutdown
from fedstride.common.errors import FedstrideError
from fedstride.common.job.schema import Job
from fedstride.launch.errors import reporting_errors

FOLDER = "FEDSTRIDE_CALL"
"""The environment variable that names the call's private temporary folder."""
_CALL = "call.pickle"
# With the caller's own search path, so that each import finds the same module as it does there.
_PROGRAM = (
    "import sys; scratch, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    f"from {__name__} import main; main(scratch)"
)
_END_SECONDS = 5  # for the command to end its own processes
_DRAIN_SECONDS = 2  # for output after its end, since a stray process may hold the pipes open


class Call(NamedTuple):
    command: str
    job: Job
    folder: Path
    options: dict[str, Any]


def execute(call: Call, scratch: Path, *, quiet: bool) -> None:
    (scratch / _CALL).write_bytes(pickle.dumps(call))
    output = _Output(quiet)
    with subprocess.Popen(
        [sys.executable, "-u", "-c", _PROGRAM, scratch, *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {FOLDER: str(scratch)},
        start_new_session=True,  # so that all it starts can be ended as one group
    ) as process:
        try:
            _relay(process, output)
        finally:
            _end(process)
    if process.returncode:
        raise FedstrideError(output.failure(process.returncode))


class _Output:
    """Shows the command's output on sys.stdout and sys.stderr, which a notebook displays."""

    def __init__(self, quiet: bool) -> None:
        self._quiet, self._unfinished, self._error = quiet, b"", ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._others: deque[str] = deque(maxlen=10)

    def printed(self, data: bytes) -> None:
        print(self._decoder.decode(data), end="", flush=True)

    def logged(self, data: bytes) -> None:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        for line in lines:
            self._show(_entry(line.decode(errors="replace")))

    def failure(self, status: int) -> str:
        ended = f"The run's process ended with status {status}. The same call goes on from here."
        return self._error or "\n".join([ended, *self._others])

    def _show(self, entry: dict[str, str]) -> None:
        text = logs.plain(": ".join(filter(None, [entry.get("process"), entry["message"]])))
        if entry["level"] == "error":  # the first is the cause, and any other its effect
            self._error = self._error or f"{text}\n\n{entry.get('traceback', '')}".strip()
        elif entry["level"] != "info" or "source" in entry:
            self._others.append(text)
            print(text, file=sys.stderr, flush=True)
        elif not self._quiet:
            print(text, flush=True)


def _entry(line: str) -> dict[str, str]:
    """Parses a log line. One from before the start, or from two processes at once, is not JSON."""
    with suppress(ValueError):
        if isinstance(entry := json.loads(line), dict) and {"level", "message"} <= entry.keys():
            return entry
    return {"level": "warning", "message": line}


def _relay(process: subprocess.Popen[bytes], output: _Output) -> None:
    assert process.stdout and process.stderr
    with selectors.DefaultSelector() as pipes:
        pipes.register(process.stdout, selectors.EVENT_READ, output.printed)
        pipes.register(process.stderr, selectors.EVENT_READ, output.logged)
        last_seen = time.monotonic()
        while pipes.get_map() and time.monotonic() < last_seen + _DRAIN_SECONDS:
            for pipe, _ in pipes.select(timeout=0.2):
                if data := os.read(pipe.fd, 1 << 16):
                    pipe.data(data)
                else:
                    pipes.unregister(pipe.fd)
            if process.poll() is None:
                last_seen = time.monotonic()
    process.wait()


def _end(process: subprocess.Popen[bytes]) -> None:
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_END_SECONDS)
    finally:  # even after a second Ctrl-C
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main(scratch: str) -> None:
    """The fresh interpreter's side: it runs the ordinary command."""
    caller_pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    logs.use_json()
    logs.start_logging()
    shutdown.exit_on_signals()
    threading.Thread(target=_end_with_caller, args=(caller_pipe, scratch), daemon=True).start()
    with reporting_errors():
        call: Call = pickle.loads(Path(scratch, _CALL).read_bytes())
        command: click.Command = getattr(train, call.command)
        context = click.Context(command, obj=(call.job, call.folder))
        context.invoke(command, **call.options)


def _end_with_caller(caller_pipe: int, scratch: str) -> None:
    """Cleans up and stops if the caller is killed, as a notebook's kernel is on a restart."""
    os.read(caller_pipe, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGTERM)
