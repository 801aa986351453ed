"""The options that `coordinator` and `serve` share."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedstride.cli import options
from fedstride.common.errors import FedstrideError

if TYPE_CHECKING:
    from fedstride.coordinator.folder import CoordinatorFolder
    from fedstride.coordinator.server import Host

_OPTIONS: list[Callable[[Any], Any]] = [
    options.address(
        "--listen", required=True, help="Where to bind, as in 0.0.0.0:7600 or [::]:7600."
    ),
    options.endpoint(
        "--advertise", help="Where workers connect.  [default: --listen, or this host's name]"
    ),
    options.address(
        "--websocket", help="Also accept workers in WebSockets here, behind an ingress."
    ),
    options.address("--health", help="Serve the gRPC health check here, in plain text."),
    options.option(
        "--sites-from",
        type=options.PATH,
        metavar="DIR",
        help="Take over the enrolled workers of the run in this state folder.",
    ),
    options.option(
        "--authority-cert",
        type=options.PATH,
        metavar="FILE",
        help="Your own CA certificate, then its issuers up to the root (PEM).",
    ),
    options.option("--authority-key", type=options.PATH, metavar="FILE", help="Its key (PEM)."),
]


def host_options[Command](command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def host_of(
    state: CoordinatorFolder,
    sites_from: Path | None,
    authority_cert: Path | None,
    authority_key: Path | None,
    **given: Any,
) -> Host:
    from fedstride.coordinator.folder import CoordinatorFolder
    from fedstride.coordinator.membership.authority import Authority
    from fedstride.coordinator.membership.invitations import adopt_sites
    from fedstride.coordinator.server import Host

    authority = None
    if authority_cert and authority_key:
        authority = Authority.from_files(authority_cert, authority_key)
    elif authority_cert or authority_key:
        raise FedstrideError("--authority-cert and --authority-key go together.")
    if sites_from:
        adopt_sites(state, CoordinatorFolder(sites_from))
    return Host(authority=authority, **given)
