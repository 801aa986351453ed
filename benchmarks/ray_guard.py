"""Keeps Ray, on which Flower simulates, from reaching past this machine."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.processes import Run, require_loopback_only

# Without this file in HOME, Ray asks the clouds' metadata addresses, even with its statistics off.
BOOTSTRAP = "ray_bootstrap_config.yaml"
SETTINGS = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # On Linux too: take loopback as the node's address, and look for no route to the internet.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@contextmanager
def confined_run(parent: Path) -> Iterator[Run]:
    require_loopback_only()
    # A path within the run's folder may be too long for Ray's Unix sockets.
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets, Run(parent) as run:
        run.environment.update(SETTINGS, RAY_TMPDIR=sockets)
        Path(run.environment["HOME"], BOOTSTRAP).write_text("{}\n")
        yield run


def require_confined() -> None:
    """For a program that starts Ray, in case it is run by hand."""
    require_loopback_only()
    if not (SETTINGS.items() <= os.environ.items() and (Path.home() / BOOTSTRAP).exists()):
        settings = " ".join(map("=".join, SETTINGS.items()))
        raise SystemExit(f"Ray runs only with ~/{BOOTSTRAP} in place, and with {settings}.")
