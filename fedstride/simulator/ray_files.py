"""Gathers the files of a job's folder that go to a cluster."""

from pathlib import Path

from fedstride.common.job.folder import shareable_files
from fedstride.common.logs import listing, log


def stage(folder: Path, target: Path, state: Path) -> None:
    """Fill `target` with links to the files that may go, and log what stays."""
    withheld: list[Path] = []
    for path in shareable_files(folder, {state.resolve()}, withheld):
        link = target / path.relative_to(folder)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    if withheld:
        names = [str(path.relative_to(folder)) for path in withheld]
        log.info("not sent to Ray: %s", listing(names, most=20))
