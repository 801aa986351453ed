"""How a failed command ends: one clear line on stderr, and exit status 1."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fedstride.common import shutdown
from fedstride.common.errors import describe, traceback_of
from fedstride.common.logs import is_json, log, plain


@contextmanager
def reporting_errors(process: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if shutdown.stopping.is_set():  # a mere effect of the signal, whose thread will exit
            threading.Event().wait()
        report_error(error, process)
        sys.exit(1)


def report_error(error: BaseException, process: str = "") -> None:
    trace = traceback_of(error)
    if is_json():
        log.error("%s", describe(error), extra={"fields": {"traceback": trace} if trace else {}})
    else:
        last = f"{process}: " * bool(process) + f"error: {describe(error)}"
        sys.stderr.write("".join(plain(line) + "\n" for line in [*trace.splitlines(), last]))
