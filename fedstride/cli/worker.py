"""The command that runs a site's worker."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fedstride.cli import options
from fedstride.cli.policy import key, policy_options
from fedstride.common.transport.address import Endpoint

if TYPE_CHECKING:
    from fedstride.worker.privacy.policy import SitePolicy


@click.command()
@options.option("--task", metavar="FILE:CLASS", required=True, help="The task that this site runs.")
@options.state
@options.option(
    "--invite",
    type=options.PATH,
    metavar="FILE",
    help="The file that holds the invitation, or - for standard input. Needed once.",
)
@options.option("--data", type=options.PATH, help="Given to the task as site.data.")
@options.option("--algorithm", metavar="FILE:CLASS", help="The job's algorithm, if it is your own.")
@options.endpoint("--coordinator", help="Connect here, not to the invitation's address.")
@policy_options
@options.option("--stay", is_flag=True, help="When the job ends, wait for the next.")
@options.device
@options.threads
def worker(
    state: Path,
    invite: Path | None,
    data: Path | None,
    coordinator: Endpoint | None,
    policy: SitePolicy,
    stay: bool,
    **host: Any,
) -> None:
    """Join a federation, or rejoin it."""
    from fedstride.worker.folder import WorkerFolder
    from fedstride.worker.main import Membership, work
    from fedstride.worker.rpc.identity import read_invitation
    from fedstride.worker.training.task_session import Host

    invitation = partial(read_invitation, invite)
    membership = Membership(WorkerFolder(state), invitation, coordinator, policy)
    work(membership, Host(folder=Path(), **host), data, stay)


COMMANDS = [worker, key]
