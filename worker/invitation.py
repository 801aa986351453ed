"""Reads the invitation that a site's owner names."""

import sys
from functools import cache
from pathlib import Path

from fedstride.common.credentials import INVITATION_BYTES, INVITATION_PREFIX, Credential
from fedstride.common.errors import FedstrideError


def read_invitation(path: Path | None) -> Credential | None:
    if path is None:
        return None
    if INVITATION_PREFIX in str(path) and len(str(path)) > 255:  # and must not be quoted back
        raise FedstrideError(
            "--invite takes a file, not the invitation itself, which other users could read in "
            "the process list. Save it to a file, or pass - and paste it."
        )
    if str(path) == "-":
        return Credential.from_invitation(_standard_input(INVITATION_BYTES))
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return Credential.from_invitation(file.read(INVITATION_BYTES))


@cache
def _standard_input(limit: int) -> str:
    return sys.stdin.readline(limit) if sys.stdin.isatty() else sys.stdin.read(limit)
