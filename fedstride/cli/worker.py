"""The command that runs a site's worker."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import click

from fedstride.cli import options
from fedstride.common.transport.address import Endpoint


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
@options.option(
    "--require-secure-aggregation",
    is_flag=True,
    help="Refuse a job that would see this site's update.",
)
@options.option(
    "--require-epsilon",
    type=click.FloatRange(0.01, 1000),
    help="Refuse a job without per-example privacy this strong, and spend no more over all jobs.",
)
@options.option(
    "--require-delta",
    type=click.FloatRange(1e-15, 1, max_open=True),
    default=1e-5,
    help="The delta that goes with --require-epsilon.",
)
@options.option(
    "--allow-cross-site",
    is_flag=True,
    help="Let a job send the model that this site trains alone to the other sites.",
)
@options.option("--stay", is_flag=True, help="When the job ends, wait for the next.")
@options.device
@options.threads
def worker(
    state: Path,
    invite: Path | None,
    data: Path | None,
    coordinator: Endpoint | None,
    require_secure_aggregation: bool,
    require_epsilon: float | None,
    require_delta: float,
    allow_cross_site: bool,
    stay: bool,
    **host: Any,
) -> None:
    """Join a federation, or rejoin it."""
    from fedstride.common.job.schema import Guarantee
    from fedstride.worker.folder import WorkerFolder
    from fedstride.worker.main import Membership, work
    from fedstride.worker.privacy.policy import SitePolicy
    from fedstride.worker.rpc.identity import read_invitation
    from fedstride.worker.training.task_session import Host

    given = click.get_current_context().get_parameter_source("require_delta")
    if require_epsilon is None and given != click.core.ParameterSource.DEFAULT:
        raise click.UsageError("--require-delta does nothing without --require-epsilon.")
    if math.isnan((require_epsilon or 0) + require_delta):  # which is within any range of click's
        raise click.UsageError("--require-epsilon and --require-delta take numbers, not nan.")
    limit = Guarantee(epsilon=require_epsilon, delta=require_delta) if require_epsilon else None
    policy = SitePolicy(require_secure_aggregation, limit, allow_cross_site)
    invitation = partial(read_invitation, invite)
    membership = Membership(WorkerFolder(state), invitation, coordinator, policy)
    work(membership, Host(folder=Path(), **host), data, stay)


COMMANDS = [worker]
