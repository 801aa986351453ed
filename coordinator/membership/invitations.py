"""Opens a folder's authority, records its address, and makes invitations."""

import socket
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel

from fedstride.common.errors import FedstrideError
from fedstride.common.storage import files
from fedstride.common.storage.folder import remember
from fedstride.common.transport.address import Address, Endpoint
from fedstride.common.transport.credentials import Credential, fingerprint, key_to_pem, new_key
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.membership import site_table
from fedstride.coordinator.membership.authority import Authority
from fedstride.coordinator.membership.sites import Sites, add_invitations, check_name

_FILE_NAME_BYTES = 240  # most file systems allow 255, and a draft's name is longer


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
    entries = Sites(earlier).entries
    state.create()
    with state.editing():
        if state.authority.exists():
            if files.read_record(state.authority, Authority).server_name != authority.server_name:
                raise FedstrideError(f"{state.path} already has sites of its own.")
            return
        if entries:
            site_table.create(state.sites, entries)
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
    return invite_all(state, [name], address, hours)[name]


def invite_all(
    state: CoordinatorFolder, names: Sequence[str], address: Endpoint, hours: float
) -> dict[str, str]:
    """Each name's invitation. If one cannot be invited, none is."""
    authority, keys = open_authority(state), {name: new_key() for name in names}
    fingerprints = {name: fingerprint(key.public_key()) for name, key in keys.items()}
    lines = {}
    for entry in add_invitations(state, fingerprints, hours):
        key = keys[entry.name]
        lines[entry.name] = Credential(
            address=str(address),
            server_name=authority.server_name,
            root=authority.root,
            chain=authority.certify_invitation(entry.invitation_subject, key.public_key()),
            key=key_to_pem(key),
        ).to_invitation()
    return lines


def invitation_files(names: Sequence[str], folder: Path) -> dict[str, Path]:
    """Where each name's invitation goes. Refuses a name that gives no file of its own there."""
    paths: dict[str, Path] = {}
    seen: dict[str, str] = {}
    for name in names:
        check_name(name)
        file_name = f"{name}.invite"
        if name[0] == "." or {"/", "\\"} & set(name) or len(file_name.encode()) > _FILE_NAME_BYTES:
            raise FedstrideError(
                f"{name!r} cannot name a file. Invite that site by itself, with --out."
            )
        # Some file systems ignore case, and how an accent is encoded.
        if (folded := unicodedata.normalize("NFD", name.casefold())) in seen:
            raise FedstrideError(
                f"{seen[folded]!r} and {name!r} would share a file. List each site once."
            )
        seen[folded], paths[name] = name, folder / file_name
    return paths
