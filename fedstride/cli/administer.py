"""Commands that act on a coordinator's state folder."""

import time
from pathlib import Path

import click

from fedstride.cli import options
from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log
from fedstride.common.transport.address import Address

_STARTUP_SECONDS = 5


@click.command()
@click.argument("name")
@options.state
@options.option(
    "--hours",
    type=click.FloatRange(0, 24 * 365, min_open=True),
    default=72,
    help="How long it can be used.",
)
@options.address("--advertise", help="Where the worker connects.  [default: the coordinator's]")
@options.option(
    "--out", type=options.FILE, metavar="FILE", help="Write it to a file that only you can read."
)
def invite(
    name: str, state: Path, hours: float, advertise: Address | None, out: Path | None
) -> None:
    """Print a single-use invitation for a site."""
    from fedstride.common.storage import files
    from fedstride.coordinator.folder import CoordinatorFolder
    from fedstride.coordinator.membership import invitations

    folder = CoordinatorFolder(state)
    give_up = time.monotonic() + _STARTUP_SECONDS  # for a coordinator started a moment ago
    while advertise is None:
        if folder.exists() and (known := invitations.recorded_address(folder)):
            advertise = Address.parse(known.advertised)
        elif time.monotonic() > give_up:
            raise FedstrideError(
                f"No coordinator has started in {state}, so its address is unknown. Start it "
                "first, or pass --advertise HOST:PORT."
            )
        else:
            time.sleep(0.05)
    line = invitations.invite(folder, name, advertise, hours)
    if out:
        files.write_file(out, f"{line}\n".encode())
    else:
        click.echo(line)


@click.command()
@click.argument("name")
@options.state
def revoke(name: str, state: Path) -> None:
    """End a site's access."""
    from fedstride.coordinator.folder import CoordinatorFolder
    from fedstride.coordinator.membership.sites import Sites

    folder = CoordinatorFolder(state)
    folder.require()
    Sites(folder).revoke(name)
    log.info("%s is revoked", name)


@click.command()
@click.argument("which", metavar="ROUND")
@options.state
def rollback(which: str, state: Path) -> None:
    """Go back to the checkpoint of a ROUND, or to the "best".

    Later rounds are abandoned. Stop the coordinator first.
    """
    from fedstride.coordinator.folder import CoordinatorFolder
    from fedstride.coordinator.run.store import RunStore

    store = RunStore(CoordinatorFolder(state))
    store.folder.require()
    with store.folder.locked():
        run = store.read()
        store.roll_back(run, store.checkpoint(run, which))
    log.info("back at round %d; start the coordinator to go on", run.round)


@click.command()
@click.argument("which", metavar="ROUND")
@options.state
@options.option("--out", type=options.FILE, metavar="FILE", required=True, help="Where to write.")
def export(which: str, state: Path, out: Path) -> None:
    """Write the model of a ROUND, the "best" or the "last" as safetensors."""
    from fedstride.coordinator.folder import CoordinatorFolder
    from fedstride.coordinator.run.store import RunStore

    store = RunStore(CoordinatorFolder(state))
    store.folder.require()
    run = store.read()
    store.export(run, checkpoint := store.checkpoint(run, which), out)
    log.info("%s is the model of round %d", out, checkpoint.round)


@click.command()
@click.argument("address", metavar="HOST:PORT")
def health(address: str) -> None:
    """Exit 0 if the coordinator's --health port says that it is serving."""
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    target = f"dns:///{Address.parse(address)}"
    with grpc.insecure_channel(target, options=[("grpc.enable_http_proxy", 0)]) as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(), timeout=3
            )
        except grpc.RpcError as error:
            raise FedstrideError(f"No answer from {address}: {error.code().name}.") from None
    if reply.status != reply.SERVING:
        raise FedstrideError(f"{address} is not serving.")


COMMANDS = [invite, revoke, rollback, export, health]
