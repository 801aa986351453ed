"""Waits for submitted jobs, from another process."""

import time
from collections.abc import Collection, Iterable

from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.standing.queue import Queue, QueuedJob
from fedstride.coordinator.status import read_jobs, read_status

_INTERVAL = 0.1
_LONG_WAIT = 2.0  # seconds before a wait is worth a log line


def wait_for(names: Collection[str], state: CoordinatorFolder) -> None:
    """Log the jobs' progress until all are over. Raises unless all are done."""
    queue, shown, since = Queue.of(state), dict[str, str](), dict[str, tuple[str, float]]()
    while not all(queue.find(name).is_over for name in names):
        for job in (each for each in read_jobs(state, is_over=False) if each.name in names):
            if since.get(job.name, ("", 0))[0] != job.waiting_for:
                since[job.name] = job.waiting_for, time.monotonic()
            is_long = job.waiting_for and time.monotonic() - since[job.name][1] > _LONG_WAIT
            line = job.progress() + f"; {job.waiting_for}" * bool(is_long)
            if line != shown.get(job.name):
                log.info("%s: %s", job.name, line)
                shown[job.name] = line
        time.sleep(_INTERVAL)
        queue.refresh()
    _report(map(queue.find, names), state)


def _report(jobs: Iterable[QueuedJob], state: CoordinatorFolder) -> None:
    failures = []
    for job in jobs:
        folder = state.run_folder(job.name)
        if job.state == "done":
            log.info("%s is done: %s", job.name, folder.result())
            continue
        failures.append(f"{job.name} {'failed: ' + job.error if job.error else 'was cancelled.'}")
        for line in read_status(folder).traceback.splitlines():
            log.warning("%s", line)
    if failures:
        raise FedstrideError(" ".join(failures))
