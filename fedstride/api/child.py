"""The fresh interpreter's side of a call: the ordinary command, which ends if its caller does."""

import json
import os
import shutil
import signal
import threading
from pathlib import Path

from fedstride import cli

ARGUMENTS = "arguments.json"  # a command line is too short for the paths of thousands of sites


def main(scratch: str) -> None:
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_end_with_caller, args=(lifeline, scratch), daemon=True).start()
    cli.main(["--json-logs", *json.loads(Path(scratch, ARGUMENTS).read_text())])


def _end_with_caller(lifeline: int, scratch: str) -> None:
    """A caller that is killed, as a kernel is on a restart, leaves this and its folder behind."""
    os.read(lifeline, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGTERM)
