"""`fedstride status --watch`: another process's run, shown at each change until it ends."""

import logging
import sys
import time
from collections.abc import Iterator
from functools import partial

from fedstride.common import shutdown
from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log
from fedstride.coordinator.layout import CoordinatorState
from fedstride.coordinator.status import Status, read_status
from fedstride.display import live_progress, one_line, print_status

_INTERVAL = 0.5  # seconds


def follow(state: CoordinatorState, *, as_json: bool) -> None:
    shutdown.on_signal(partial(log.setLevel, logging.ERROR))  # Ctrl-C here stops no run
    if sys.stdout.isatty() and not as_json:
        with live_progress(stderr=False) as show:
            for status in _changes(state):
                show(status)
        print_status(status)
    else:
        shown = ""
        for status in _changes(state):
            if (line := status.model_dump_json() if as_json else one_line(status)) != shown:
                print(shown := line, flush=True)
    if status.state == "failed":
        raise FedstrideError(f"The run failed: {status.error}")


def _changes(state: CoordinatorState) -> Iterator[Status]:
    """A stopped run is waited for, since a supervisor may be about to start it again."""
    yield (last := read_status(state))
    while last.state not in ("done", "failed"):
        time.sleep(_INTERVAL)
        if (status := read_status(state)) != last:
            yield (last := status)
