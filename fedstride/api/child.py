"""The fresh interpreter's side of a call: the ordinary command, which ends if its caller does."""

import inspect
import os
import pickle
import shutil
import signal
import threading
from pathlib import Path
from typing import Any, NamedTuple

from fedstride.cli import train
from fedstride.common import logs, shutdown
from fedstride.common.job.schema import Job
from fedstride.launch.errors import reporting_errors

CALL = "call.pickle"


class Call(NamedTuple):
    command: str
    job: Job
    folder: Path
    options: dict[str, Any]


def main(scratch: str) -> None:
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    logs.use_json()
    logs.start_logging()
    shutdown.exit_on_signals()
    threading.Thread(target=_end_with_caller, args=(lifeline, scratch), daemon=True).start()
    with reporting_errors():
        call: Call = pickle.loads(Path(scratch, CALL).read_bytes())
        inspect.unwrap(getattr(train, call.command).callback)(call.job, call.folder, **call.options)


def _end_with_caller(lifeline: int, scratch: str) -> None:
    """A caller that is killed, as a kernel is on a restart, leaves this and its folder behind."""
    os.read(lifeline, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGTERM)
