"""Starts a federation's processes on this host."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from fedstride.common.job.schema import Job
    from fedstride.coordinator.folder import CoordinatorFolder
    from fedstride.monitor.watching import Monitors


class Launch(NamedTuple):
    """What every command that runs a coordinator is given."""

    job: Job
    folder: Path
    """Where the job's files are."""
    state: CoordinatorFolder
    device: str
    threads: int | None
    monitors: Monitors
