"""The command that tries a site before a study."""

import sys
import traceback
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import click

from fedstride.cli import options
from fedstride.common.errors import TaskError, describe
from fedstride.common.logs import plain
from fedstride.common.transport.address import Endpoint


@click.command()
@options.state
@options.option(
    "--invite",
    type=options.PATH,
    metavar="FILE",
    help="The file that holds the invitation, or - for standard input. It is not spent.",
)
@options.endpoint("--coordinator", help="Connect here, not to the invitation's address.")
@options.option("--task", metavar="FILE:CLASS", help="The task to try.  [default: the job's]")
@options.option("--data", type=options.PATH, help="Given to the task as site.data.")
@options.option(
    "--job", "job_file", type=options.FILE, metavar="FILE", help="Take the task's options from it."
)
@options.settings
@options.device
@options.threads
def check(
    state: Path,
    invite: Path | None,
    coordinator: Endpoint | None,
    task: str | None,
    data: Path | None,
    job_file: Path | None,
    settings: tuple[str, ...],
    device: str,
    threads: int | None,
) -> None:
    """Try a site's route, identity, task, device, data and disk.

    It changes nothing, so it can run beside the site's worker. It exits 1 if any check fails.
    """
    from fedstride.common.job.reading import read_job
    from fedstride.common.site import Site
    from fedstride.worker.checks.connection import ConnectionChecks
    from fedstride.worker.checks.disk import check_disk
    from fedstride.worker.checks.training import TrainingChecks
    from fedstride.worker.folder import WorkerFolder
    from fedstride.worker.rpc.identity import read_invitation
    from fedstride.worker.training.task_session import Host

    required = () if job_file else ("task=unnamed:Task", "rounds=1", "workers.count=1")
    job = read_job(job_file, (*required, *settings))
    host = Host(task or "", Path(), device, threads)
    if job_file and not task:
        host = host._replace(task=job.task, folder=job_file.parent)
    folder, report = WorkerFolder(state), _Report()

    connection = ConnectionChecks(folder, cache(partial(read_invitation, invite)), coordinator)
    report.run("route", connection.route)
    report.run("identity", connection.identity, after=["route"])
    site = Site(
        connection.name, data, connection.index, max(job.workers.count, connection.index + 1)
    )

    training = TrainingChecks(host, job)
    if host.task:
        report.run("task", training.task)
    else:
        report.skip("task", "pass --task or --job, unless this site joins with a script")
    report.run("device", training.device)
    report.run("data", partial(training.data, site, job.rounds), after=["task", "device"])
    report.run("disk", partial(check_disk, folder, training.moving_bytes, training.frozen_bytes))
    sys.exit(int(report.has_failed))


class _Report:
    """Runs checks, and prints one line for each."""

    def __init__(self) -> None:
        self._passed: set[str] = set()
        self.has_failed = False

    def run(self, name: str, attempt: Callable[[], str], after: list[str] | None = None) -> None:
        if missing := [other for other in after or [] if other not in self._passed]:
            self.skip(name, f"it needs the {' and the '.join(missing)}")
            return
        try:
            self._print(name, "ok", attempt())
            self._passed.add(name)
        except Exception as error:
            self._print(name, "FAILED", _explain(error))
            self.has_failed = True

    def skip(self, name: str, reason: str) -> None:
        self._print(name, "skipped", reason)

    def _print(self, name: str, outcome: str, text: str) -> None:
        click.echo(f"{name:<9} {outcome:<8} {plain(text)}")


def _explain(error: Exception) -> str:
    """An error in one line. The task's own is quoted, since the line stays at the site."""
    if not (isinstance(error, TaskError) and (cause := error.__cause__)):
        return describe(error)
    if isinstance(cause, PermissionError):
        return f"this user may not open {cause.filename}; ask IT for access to it"
    if isinstance(cause, ModuleNotFoundError):
        return f"the task imports {cause.name}, which is missing; install it, or ask IT to"
    frames = traceback.extract_tb(cause.__traceback__)
    libraries = sys.prefix, sys.base_prefix, "<"
    frame = ([each for each in frames if not each.filename.startswith(libraries)] or frames)[-1]
    return f"{type(cause).__name__} at {frame.filename}:{frame.lineno}: {cause}"


COMMANDS = [check]
