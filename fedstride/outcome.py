"""How a failed command ends: one clear line on stderr, and exit status 1."""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from fedstride.common import shutdown
from fedstride.common.errors import FedstrideError, TaskError, describe
from fedstride.common.logs import plain


@contextmanager
def reporting_errors(speaker: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if shutdown.stopping.is_set():  # a mere effect of the signal, whose thread will exit
            threading.Event().wait()
        lines = [f"{speaker}: " * bool(speaker) + f"error: {describe(error)}"]
        if shown := _worth_a_traceback(error):
            lines[:0] = "".join(traceback.format_exception(shown)).splitlines()
        sys.stderr.write("".join(plain(line) + "\n" for line in lines))
        sys.exit(1)


def _worth_a_traceback(error: Exception) -> BaseException | None:
    if isinstance(error, TaskError):
        return error.__cause__
    is_explained = isinstance(error, FedstrideError) or getattr(error, "filename", None)
    return None if is_explained else error
