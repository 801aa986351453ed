"""Opens a folder's authority, records its address, and makes invitations."""

import socket
from contextlib import suppress
from datetime import UTC, datetime

from pydantic import BaseModel

from fedstride.common.errors import FedstrideError
from fedstride.common.storage import files
from fedstride.common.storage.folder import remember
from fedstride.common.transport.address import Address, Endpoint
from fedstride.common.transport.credentials import Credential, fingerprint, key_to_pem, new_key
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.membership.authority import Authority
from fedstride.coordinator.membership.sites import Sites


class AddressRecord(BaseModel):
    advertised: str
    port: int
    """The one that was bound, which a restart asks for again when any would do."""


def open_authority(state: CoordinatorFolder, own: Authority | None = None) -> Authority:
    """The folder's authority, made on first use. `own` may replace it under the same root."""
    state.create()
    with state.editing():
        held = files.read_record(state.authority, Authority) if state.authority.exists() else None
        if held and own and held.root != own.root:
            raise FedstrideError(
                f"{state.path} already has an authority with another root, which its invitations "
                "and workers trust. Use a new state folder."
            )
        if held and own:
            own.server_name = held.server_name
        authority = own or held or Authority.new()
        if authority.expiry < datetime.now(UTC):
            raise FedstrideError(
                f"The authority in {state.path} expired on {authority.expiry:%Y-%m-%d}, so no "
                "worker could connect. Start the coordinator with a new --authority-cert."
            )
        if authority is not held:
            files.write_record(state.authority, authority)
            remember(state.authority)
    return authority


def adopt_sites(state: CoordinatorFolder, earlier: CoordinatorFolder) -> None:
    """Give a new run an earlier one's authority and sites, so that no worker enrols again."""
    earlier.require()
    earlier.check()
    authority = files.read_record(earlier.authority, Authority)
    state.create()
    with state.editing():
        if state.authority.exists():
            if files.read_record(state.authority, Authority).server_name != authority.server_name:
                raise FedstrideError(f"{state.path} already has sites of its own.")
            return
        if earlier.sites.exists():
            files.write_file(state.sites, earlier.sites.read_bytes())
            remember(state.sites)
        files.write_record(state.authority, authority)
        remember(state.authority)


def recorded_address(state: CoordinatorFolder) -> AddressRecord | None:
    with suppress(FileNotFoundError, FedstrideError):  # each start writes it anew
        return files.read_record(state.address, AddressRecord)
    return None


def announce(state: CoordinatorFolder, bound: Address, advertise: Endpoint | None) -> Endpoint:
    if advertise is None:
        advertise = bound._replace(host=socket.gethostname()) if bound.is_wildcard else bound
    files.write_record(state.address, AddressRecord(advertised=str(advertise), port=bound.port))
    return advertise


def invite(state: CoordinatorFolder, name: str, address: Endpoint, hours: float) -> str:
    authority, key = open_authority(state), new_key()
    entry = Sites(state).invite(name, fingerprint(key.public_key()), hours)
    return Credential(
        address=str(address),
        server_name=authority.server_name,
        root=authority.root,
        chain=authority.certify_invitation(entry.invitation_subject, key.public_key()),
        key=key_to_pem(key),
    ).to_invitation()
