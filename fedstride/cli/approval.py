"""Commands with which a site's owner decides on jobs: pending, approve and reject."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedstride.cli import options
from fedstride.common.logs import log, plain

if TYPE_CHECKING:
    from fedstride.worker.approval import Approvals


def _approvals(state: Path) -> Approvals:
    from fedstride.worker.approval import Approvals
    from fedstride.worker.folder import WorkerFolder

    (folder := WorkerFolder(state)).require()
    return Approvals(folder)


@click.command()
@options.state
@options.option("--json", "as_json", is_flag=True, help="Print one JSON list.")
def pending(state: Path, as_json: bool) -> None:
    """Show the job that waits: what will run, what will leave the site, and what has changed."""
    from fedstride.worker.review import Review

    approvals = _approvals(state)
    review = Review.of(request, approvals) if (request := approvals.pending()) else None
    if as_json:
        click.echo(json.dumps([review.model_dump()] if review else []))
    else:
        click.echo("\n".join(map(plain, review.lines() if review else ["No job is waiting."])))


@click.command()
@click.argument("digest")
@options.state
def approve(digest: str, state: Path) -> None:
    """Let the job that waits run at this site. DIGEST is the one that `pending` shows."""
    _approvals(state).decide(digest, "approved")
    log.info("the job is approved")


@click.command()
@click.argument("digest")
@options.state
def reject(digest: str, state: Path) -> None:
    """Refuse the job that waits, and tell the coordinator so."""
    _approvals(state).decide(digest, "rejected")
    log.info("the job is rejected")


COMMANDS = [pending, approve, reject]
