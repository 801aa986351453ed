"""The command that verifies a site's audit log."""

import json
from pathlib import Path

import click

from fedstride.cli import options
from fedstride.common.errors import FedstrideError


@click.command()
@options.state
@options.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@options.option(
    "--head",
    "heads",
    metavar="HASH",
    multiple=True,
    help="Confirm that this hash, which someone else has kept, is in the log. Repeatable.",
)
def audit(state: Path, as_json: bool, heads: tuple[str, ...]) -> None:
    """Verify a worker's audit log, and sum up its jobs and what left the site."""
    from fedstride.worker.audit.text import as_text
    from fedstride.worker.audit.verify import verify
    from fedstride.worker.folder import WorkerFolder

    findings = verify(folder := WorkerFolder(state), [head.strip().lower() for head in heads])
    click.echo(json.dumps(findings.model_dump(mode="json")) if as_json else as_text(findings))
    if not findings.intact:
        raise FedstrideError(f"{folder.audit} was altered. {findings.problems[0]}")
    if not all(findings.heads.values()):
        raise FedstrideError(
            f"{folder.audit} lacks a hash that --head gave. Either the hash is another site's, or "
            "the log was rewritten or replaced by an older copy."
        )


COMMANDS = [audit]
