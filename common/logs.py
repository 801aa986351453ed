"""Log lines in which other people's text stays text."""

import errno
import logging
import os
import sys

from fedstride.common import json_logs

log = logging.getLogger("fedstride")
"""A record's `extra={"fields": {...}}` become keys of its object in JSON logs."""

_json_descriptor: int | None = None  # which forked children inherit


def plain(text: str) -> str:
    """Escapes line breaks, terminal controls and whatever else does not print."""
    return "".join(
        char if char.isprintable() else char.encode("unicode_escape").decode() for char in text
    )


def listing(names: list[str] | tuple[str, ...], most: int = 8) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            # Looked up each time, since a live display takes over sys.stderr.
            sys.stderr.write(plain(self.format(record)) + "\n")
        except OSError as error:  # a closed pipe or a full disk under the log must not end a run
            if error.errno in (errno.EIO, errno.EPIPE):  # or the last flush would fail the exit
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def use_json() -> None:
    """For this process and its children. Call it before `start_logging`, and before any thread."""
    global _json_descriptor
    _json_descriptor = json_logs.take_over_stderr()


def is_json() -> bool:
    return _json_descriptor is not None


def start_logging(speaker: str = "", level: int = logging.INFO) -> None:
    handler = (
        _Lines() if _json_descriptor is None else json_logs.JsonLines(_json_descriptor, speaker)
    )
    prefix = f"{speaker}: " if speaker else ""
    handler.setFormatter(logging.Formatter(f"%(asctime)s {prefix}%(message)s", "%Y-%m-%d %H:%M:%S"))
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(level)
