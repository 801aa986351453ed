"""Runs before every `up`: invites each site that has a folder and is not enrolled or revoked.

Usage: invite_sites.py STATE INVITATIONS HOST:PORT
"""

import sys
from pathlib import Path

from fedstride.common.storage import files
from fedstride.common.transport.address import Address
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.membership import invitations
from fedstride.coordinator.membership.sites import Sites
from fedstride.launch.errors import reporting_errors

HOURS = 24


def invite_sites(state: CoordinatorFolder, folders: Path, address: Address) -> None:
    known = {entry.name: entry for entry in Sites(state).entries}
    # By length first, so that site-10 takes its index after site-9.
    for folder in sorted(folders.iterdir(), key=lambda path: (len(path.name), path.name)):
        entry = known.get(folder.name)
        if entry and entry.revoked:
            print(f"{folder.name} is revoked, and stays so until you invite it")
        elif entry and entry.key:
            print(f"{folder.name} is enrolled")
        else:  # an earlier invitation may have expired, or never reached its file
            line = invitations.invite(state, folder.name, address, HOURS)
            files.write_file(folder / "invitation", f"{line}\n".encode())
            print(f"{folder.name} is invited")


if __name__ == "__main__":
    state, folders, address = sys.argv[1:]
    with reporting_errors():
        invite_sites(CoordinatorFolder(Path(state)), Path(folders), Address.parse(address))
