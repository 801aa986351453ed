"""What a site's owner can require of a job: the worker's options, and the command `key`."""

import math
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from fedstride.cli import options
from fedstride.common import limits

_OPTIONS = [
    options.option(
        "--require-secure-aggregation",
        is_flag=True,
        help="Refuse a job that would see this site's update.",
    ),
    options.option(
        "--peers",
        type=options.FILE,
        metavar="FILE",
        help="Require secure aggregation, and trust only these lines of `fedstride key` in a sum.",
    ),
    options.option(
        "--min-peers",
        type=click.IntRange(2, limits.MASKED_WORKERS),
        help="Require secure aggregation, with this many sites in every sum, this one included.",
    ),
    options.option(
        "--require-epsilon",
        type=click.FloatRange(0.01, 1000),
        help="Refuse a job without per-example privacy this strong, and spend no more over all "
        "jobs.",
    ),
    options.option(
        "--require-delta",
        type=click.FloatRange(1e-15, 1, max_open=True),
        default=1e-5,
        help="The delta that goes with --require-epsilon.",
    ),
    options.option(
        "--allow-cross-site",
        is_flag=True,
        help="Let a job send the model that this site trains alone to the other sites.",
    ),
    options.option(
        "--share-tracebacks",
        is_flag=True,
        help="Send the coordinator the whole traceback of a failure, which may quote data.",
    ),
]


def policy_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options, and gives them to the command as one SitePolicy, named `policy`."""

    @wraps(command)
    def with_policy(
        require_secure_aggregation: bool,
        peers: Path | None,
        min_peers: int | None,
        require_epsilon: float | None,
        require_delta: float,
        allow_cross_site: bool,
        share_tracebacks: bool,
        **others: Any,
    ) -> None:
        from fedstride.common.job.schema import Guarantee
        from fedstride.worker.privacy.policy import SitePolicy
        from fedstride.worker.privacy.signing import read_pins

        given = click.get_current_context().get_parameter_source("require_delta")
        if require_epsilon is None and given != click.core.ParameterSource.DEFAULT:
            raise click.UsageError("--require-delta does nothing without --require-epsilon.")
        if math.isnan((require_epsilon or 0) + require_delta):  # which is within any of its ranges
            raise click.UsageError("--require-epsilon and --require-delta take numbers, not nan.")
        limit = Guarantee(epsilon=require_epsilon, delta=require_delta) if require_epsilon else None
        pins = read_pins(peers) if peers else frozenset()
        policy = SitePolicy(
            require_secure_aggregation,
            limit,
            allow_cross_site,
            pins,
            min_peers or 0,
            share_tracebacks,
        )
        command(policy=policy, **others)

    decorated: Callable[..., None] = with_policy
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated


@click.command()
@options.state
def key(state: Path) -> None:
    """Print a site's public key, for the other sites' --peers.

    The first call makes the key. A worker signs with it from its next start.
    """
    from fedstride.worker.folder import WorkerFolder
    from fedstride.worker.privacy.signing import SigningKey, line_of

    click.echo(line_of(SigningKey.read_or_make(WorkerFolder(state)).public))
