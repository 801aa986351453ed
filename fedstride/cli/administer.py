"""Commands that look at a coordinator's state folder, or act on it."""

import gc
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedstride.cli import options
from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log
from fedstride.common.transport.address import Address, Endpoint, parse_endpoint

if TYPE_CHECKING:
    from fedstride.coordinator.folder import CoordinatorFolder

_STARTUP_SECONDS = 5


@click.command()
@options.coordinator_state
@options.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@options.option("--watch", is_flag=True, help="Show each change, until the run is done or fails.")
def status(state: CoordinatorFolder, as_json: bool, watch: bool) -> None:
    """Show the round, each worker, and what the round waits for."""
    from fedstride.coordinator.status import read_status
    from fedstride.monitor.watching import follow, print_status

    if watch:
        follow(state, as_json=as_json)
    elif as_json:
        click.echo(read_status(state).model_dump_json())
    else:
        print_status(read_status(state))


@click.command()
@click.argument("folders", metavar="DIR...", type=options.PATH, nargs=-1, required=True)
@options.out
@options.option(
    "--metric", metavar="NAME", help="Lead with it.  [default: a pooled score, accuracy or loss]"
)
def report(folders: tuple[Path, ...], out: Path, metric: str | None) -> None:
    """Write one HTML page about the runs in these state folders, or in a standing coordinator's."""
    from fedstride.report.page import write_report

    runs = [run for path in folders for run in _runs_in(path)]
    gc.disable()  # reading makes millions of objects and no cycles; this saves up to a third
    write_report(runs, out, metric)
    log.info("the report is %s", out)


def _runs_in(path: Path) -> list[Path]:
    from fedstride.coordinator.folder import CoordinatorFolder
    from fedstride.coordinator.standing.queue import Queue

    if not (state := CoordinatorFolder(path)).jobs.exists():
        return [path]
    runs = (state.run_folder(job.name) for job in Queue.of(state).jobs)
    if not (begun := [run.path for run in runs if run.progress.exists()]):
        raise FedstrideError(f"No job has started in {path}.")
    return begun


@click.command()
@click.argument("name", nargs=-1)
@options.coordinator_state
@options.option(
    "--hours",
    type=click.FloatRange(0, 24 * 365, min_open=True),
    default=72,
    help="How long it can be used.",
)
@options.endpoint("--advertise", help="Where the worker connects.  [default: the coordinator's]")
@options.option(
    "--out", type=options.FILE, metavar="FILE", help="Write it to a file that only you can read."
)
@options.option(
    "--names", type=options.PATH, metavar="FILE", help="Invite the site on each line of this file."
)
@options.option(
    "--out-dir",
    type=options.PATH,
    metavar="DIR",
    help="Write each to DIR/NAME.invite, which only you can read.",
)
def invite(
    name: tuple[str, ...],
    state: CoordinatorFolder,
    hours: float,
    advertise: Endpoint | None,
    out: Path | None,
    names: Path | None,
    out_dir: Path | None,
) -> None:
    """Print a single-use invitation for a site, or write one for each of several."""
    from fedstride.common.storage import files
    from fedstride.coordinator.membership import invitations

    if not (sites := [*name, *(_read_names(names) if names else ())]):
        raise click.UsageError("Give a site's NAME, or a file of names with --names.")
    if out and out_dir:
        raise click.UsageError("Pass --out or --out-dir, and not both.")
    if (names or len(sites) > 1) and not out_dir:
        raise click.UsageError("Several invitations need --out-dir, for a file each.")
    state = state.federation
    address = advertise or _advertised(state)
    if out_dir:
        paths = invitations.invitation_files(sites, out_dir)
        files.make_folder(out_dir)
        for site, line in invitations.invite_all(state, sites, address, hours).items():
            # No fsync for each, since one that a power cut loses can be made again.
            files.write_file(paths[site], f"{line}\n".encode(), durable=False)
        log.info("%d invited; the invitations are in %s", len(sites), out_dir)
    elif out:
        files.write_file(out, f"{invitations.invite(state, sites[0], address, hours)}\n".encode())
    else:
        click.echo(invitations.invite(state, sites[0], address, hours))


def _read_names(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise FedstrideError(f"{path} is not UTF-8 text, with a name on each line.") from None
    if not (names := [name for line in lines if (name := line.strip())]):
        raise FedstrideError(f"{path} holds no names.")
    return names


def _advertised(state: CoordinatorFolder) -> Endpoint:
    from fedstride.coordinator.membership.invitations import recorded_address

    give_up = time.monotonic() + _STARTUP_SECONDS  # for a coordinator started a moment ago
    while not (state.exists() and (known := recorded_address(state))):
        if time.monotonic() > give_up:
            raise FedstrideError(
                f"No coordinator has started in {state.path}, so its address is unknown. Start it "
                "first, or pass --advertise HOST:PORT."
            )
        time.sleep(0.05)
    return parse_endpoint(known.advertised)


@click.command()
@click.argument("name")
@options.coordinator_state
def revoke(name: str, state: CoordinatorFolder) -> None:
    """End a site's access."""
    from fedstride.coordinator.membership import sites

    state.require()
    sites.revoke(state, name)
    log.info("%s is revoked", name)


@click.command()
@click.argument("which", metavar="ROUND")
@options.coordinator_state
def rollback(which: str, state: CoordinatorFolder) -> None:
    """Go back to the checkpoint of a ROUND, or to the "best".

    Later rounds are abandoned. Stop the coordinator first.
    """
    from fedstride.coordinator.run.store import RunStore

    state.require()
    with state.locked():
        run = (store := RunStore(state)).read()
        store.roll_back(run, store.checkpoint(run, which))
    log.info("back at round %d; start the coordinator to go on", run.round)


@click.command()
@click.argument("which", metavar="ROUND")
@options.coordinator_state
@options.out
def export(which: str, state: CoordinatorFolder, out: Path) -> None:
    """Write the model of a ROUND, the "best" or the "last" as safetensors."""
    from fedstride.coordinator.run.store import RunStore

    state.require()
    run = (store := RunStore(state)).read()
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


COMMANDS = [status, report, invite, revoke, rollback, export, health]
