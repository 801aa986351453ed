"""Runs before every `up`: invites each site that has a folder and is not enrolled or revoked.

Usage: invite_sites.py STATE INVITATIONS HOST:PORT
"""

import sys
from pathlib import Path

from fedstride.common import files
from fedstride.common.address import Address
from fedstride.coordinator import federation
from fedstride.coordinator.layout import CoordinatorState
from fedstride.coordinator.sites import Sites
from fedstride.outcome import reporting_errors

HOURS = 24


def invite_sites(state: CoordinatorState, invitations: Path, address: Address) -> None:
    known = {entry.name: entry for entry in Sites(state).entries}
    # By length first, so that site-10 takes its index after site-9.
    for folder in sorted(invitations.iterdir(), key=lambda path: (len(path.name), path.name)):
        entry = known.get(folder.name)
        if entry and entry.revoked:
            print(f"{folder.name} is revoked, and stays so until you invite it")
        elif entry and entry.key:
            print(f"{folder.name} is enrolled")
        else:  # an earlier invitation may have expired, or never reached its file
            line = federation.invite(state, folder.name, address, HOURS)
            files.write_file(folder / "invitation", f"{line}\n".encode())
            print(f"{folder.name} is invited")


if __name__ == "__main__":
    state, invitations, address = sys.argv[1:]
    with reporting_errors():
        invite_sites(CoordinatorState(Path(state)), Path(invitations), Address.parse(address))
