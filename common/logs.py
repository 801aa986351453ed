"""Log lines, as text or as JSON, in which other people's text stays text."""

import errno
import json
import logging
import math
import os
import signal
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from itertools import islice
from typing import NoReturn

log = logging.getLogger("fedstride")
"""A record's `extra={"fields": {...}}` become keys of its object in JSON logs."""

job_name = ContextVar("job_name", default="")
"""The job that a standing coordinator's lines are about."""

_LONGEST_LINE = 1 << 16  # characters of others' output in one object
_json_descriptor: int | None = None  # which forked children inherit


def plain(text: str) -> str:
    """Escapes line breaks, terminal controls and whatever else does not print."""
    return "".join(
        char if char.isprintable() else char.encode("unicode_escape").decode() for char in text
    )


def listing(
    names: Collection[str], most: int = 8, *, why: Callable[[str], object] | None = None
) -> str:
    """The first few names, each with its reason if there is a `why`, and how many more."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return (
        ", ".join(f"{name} ({why(name)})" if why else name for name in islice(names, most)) + rest
    )


class _TextLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        record.job = f"{name}: " if (name := job_name.get()) else ""
        try:
            # Looked up each time, since a live display takes over sys.stderr.
            sys.stderr.write(plain(self.format(record)) + "\n")
        except OSError as error:  # a closed pipe or a full disk under the log must not end a run
            if error.errno in (errno.EIO, errno.EPIPE):  # or the last flush would fail the exit
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def use_json() -> None:
    """Logs JSON here and in children. Call it before `start_logging`, and before any thread."""
    global _json_descriptor
    _json_descriptor = _wrap_stderr()


def is_json() -> bool:
    return _json_descriptor is not None


def start_logging(speaker: str = "", level: int = logging.INFO) -> None:
    """Sets up the log of one of our own processes. Call it before gRPC is imported."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # we report its failures in our own words
    handler = _TextLines() if _json_descriptor is None else _JsonLines(_json_descriptor, speaker)
    prefix = f"{speaker}: " if speaker else ""
    form = f"%(asctime)s {prefix.replace('%', '%%')}%(job)s%(message)s"
    handler.setFormatter(logging.Formatter(form, "%Y-%m-%d %H:%M:%S"))
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(level)


class _JsonLines(logging.Handler):
    """Writes our own records at once, so that no way of exiting can lose one."""

    def __init__(self, descriptor: int, speaker: str) -> None:
        super().__init__()
        self._descriptor, self._who = descriptor, {"process": speaker} if speaker else {}

    def emit(self, record: logging.LogRecord) -> None:
        job = {"job": name} if (name := job_name.get()) else {}
        fields = self._who | job | getattr(record, "fields", {})
        _write(self._descriptor, record.levelname.lower(), record.getMessage(), **fields)


def _wrap_stderr() -> int:
    """Returns a descriptor for the real stderr. What others write there is wrapped on its way.

    A process does the wrapping, since a thread would lose the last words of a crash. It is
    forked, so call this before starting any thread.
    """
    sys.stderr.flush()
    real = os.dup(2)
    source, sink = os.pipe()
    if os.fork() == 0:
        os.close(sink)
        _relay(source, real)
    os.dup2(sink, 2)
    os.close(sink)
    os.close(source)
    return real


def _relay(source: int, real: int) -> NoReturn:
    """Wraps each line as JSON, until the last process that could write has gone."""
    try:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        with open(source, encoding="utf-8", errors="replace") as lines:
            while line := lines.readline(_LONGEST_LINE):
                if line.strip():
                    _write(real, "info", line.rstrip(), source="stderr")
    finally:
        os._exit(0)


def _write(descriptor: int, level: str, message: str, /, **fields: object) -> None:
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    entry = {"time": time, "level": level, "message": message, **fields}
    data = (json.dumps(_finite(entry), default=str) + "\n").encode()
    with suppress(OSError):  # a closed pipe or a full disk under the log must not end a run
        while data:
            data = data[os.write(descriptor, data) :]


def _finite(value: object) -> object:
    """Replaces NaN and infinities with None, since JSON has neither."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
