"""Runs a command in a fresh interpreter, shows its progress, and raises its failure.

The caller is never forked: its threads, event loop or GPU would be broken in the copy.
"""

import codecs
import json
import os
import pickle
import selectors
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fedstride.api import carried, child
from fedstride.common.errors import FedstrideError
from fedstride.common.logs import plain

# With the caller's own search path, so that each import finds the same module as it does there.
_PROGRAM = (
    "import sys; scratch, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    f"from {child.__name__} import main; main(scratch)"
)
_PATIENCE = 5  # seconds for the command to end its own processes
_LAST_WORDS = 2  # seconds for output after its end, since a stray process may hold the pipes open


def execute(call: child.Call, scratch: Path, *, quiet: bool) -> None:
    (scratch / child.CALL).write_bytes(pickle.dumps(call))
    transcript = _Transcript(quiet)
    with subprocess.Popen(
        [sys.executable, "-u", "-c", _PROGRAM, scratch, *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {carried.FOLDER: str(scratch)},
        start_new_session=True,  # so that all it starts can be ended as one group
    ) as process:
        try:
            _relay(process, transcript)
        finally:
            _end(process)
    if process.returncode:
        raise FedstrideError(transcript.failure(process.returncode))


class _Transcript:
    """Writes to sys.stdout and sys.stderr, which a notebook shows, unlike their descriptors."""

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
        text = plain(": ".join(filter(None, [entry.get("process"), entry["message"]])))
        if entry["level"] == "error":  # the first is the cause, and any other its effect
            self._error = self._error or f"{text}\n\n{entry.get('traceback', '')}".strip()
        elif entry["level"] != "info" or "source" in entry:
            self._others.append(text)
            print(text, file=sys.stderr, flush=True)
        elif not self._quiet:
            print(text, flush=True)


def _entry(line: str) -> dict[str, str]:
    """A line from before the command has started, or from two processes at once, is not JSON."""
    with suppress(ValueError):
        if isinstance(entry := json.loads(line), dict) and {"level", "message"} <= entry.keys():
            return entry
    return {"level": "warning", "message": line}


def _relay(process: subprocess.Popen[bytes], transcript: _Transcript) -> None:
    assert process.stdout and process.stderr
    with selectors.DefaultSelector() as pipes:
        pipes.register(process.stdout, selectors.EVENT_READ, transcript.printed)
        pipes.register(process.stderr, selectors.EVENT_READ, transcript.logged)
        last_seen = time.monotonic()
        while pipes.get_map() and time.monotonic() < last_seen + _LAST_WORDS:
            for pipe, _ in pipes.select(timeout=0.2):
                take: Callable[[bytes], None] = pipe.data
                if data := os.read(pipe.fd, 1 << 16):
                    take(data)
                else:
                    pipes.unregister(pipe.fd)
            if process.poll() is None:
                last_seen = time.monotonic()
    process.wait()


def _end(process: subprocess.Popen[bytes]) -> None:
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_PATIENCE)
    finally:  # even after a second Ctrl-C
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
