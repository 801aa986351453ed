"""The command that runs a site's worker."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fedstride.cli import options
from fedstride.cli.policy import key, policy_options
from fedstride.common import limits
from fedstride.common.transport.address import Endpoint

if TYPE_CHECKING:
    from fedstride.worker.privacy.policy import SitePolicy


class _Texts(click.types.StringParamType):
    envvar_list_splitter = "\n"  # since a path may hold spaces and colons


@click.command()
@options.option(
    "--task",
    "tasks",
    type=_Texts(),
    metavar="FILE:CLASS",
    multiple=True,
    help="A task that this site runs. Repeatable. Under --ask, a job may bring its own.",
)
@options.state
@options.option(
    "--invite",
    type=options.PATH,
    metavar="FILE",
    help="The file that holds the invitation, or - for standard input. Needed once.",
)
@options.option(
    "--data",
    type=_Texts(),
    metavar="PATH",
    multiple=True,
    help="Given to the task as site.data. One for all tasks, or one for each in their order.",
)
@options.option("--algorithm", metavar="FILE:CLASS", help="The job's algorithm, if it is your own.")
@options.endpoint("--coordinator", help="Connect here, not to the invitation's address.")
@policy_options
@options.option(
    "--floor",
    type=click.IntRange(1),
    default=limits.FLOOR,
    help="Withhold any cell of a description that has fewer rows or people.",
)
@options.option("--stay", is_flag=True, help="Outlive each job, even one that fails or crashes.")
@options.option("--ask", is_flag=True, help="Hold each job until `fedstride approve` allows it.")
@options.option("--adapted", is_flag=True, help="Run a task whose code differs from the job's.")
@options.device
@options.threads
def worker(
    state: Path,
    invite: Path | None,
    tasks: tuple[str, ...],
    data: tuple[str, ...],
    coordinator: Endpoint | None,
    policy: SitePolicy,
    floor: int,
    stay: bool,
    ask: bool,
    adapted: bool,
    **host: Any,
) -> None:
    """Join a federation, or rejoin it."""
    from fedstride.launch import staying
    from fedstride.worker.folder import WorkerFolder
    from fedstride.worker.main import Membership, work
    from fedstride.worker.rpc.identity import read_invitation
    from fedstride.worker.tasks import Offer, SiteTasks
    from fedstride.worker.training.task_session import Host

    invitation = partial(read_invitation, invite)
    membership = Membership(WorkerFolder(state), invitation, coordinator, policy, ask)
    if not (tasks or ask):
        raise click.UsageError("Missing option '--task'. Only under --ask can a job bring its own.")
    if len(data) > 1 and len(data) != len(tasks):
        raise click.UsageError("Give --data once, or once for each --task.")
    names = tasks or ("",)
    paths = [Path(x) if x else None for x in (data if data[1:] else (data or ("",)) * len(names))]
    offers = [
        Offer(Host(name, Path(), **host), path) for name, path in zip(names, paths, strict=True)
    ]
    (staying.stay if stay else work)(membership, SiteTasks(offers, adapted, floor))


COMMANDS = [worker, key]
