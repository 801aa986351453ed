"""Log lines in which other people's text stays text."""

import logging
import sys

log = logging.getLogger("fedstride")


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
        except OSError:  # a closed pipe or a full disk under the log must not end a run
            self.handleError(record)


def start_logging(speaker: str = "", level: int = logging.INFO) -> None:
    handler = _Lines()
    prefix = f"{speaker}: " if speaker else ""
    handler.setFormatter(logging.Formatter(f"%(asctime)s {prefix}%(message)s", "%Y-%m-%d %H:%M:%S"))
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(level)
