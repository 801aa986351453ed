"""The list of invited sites and their keys, which commands edit beside a running coordinator."""

import difflib
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import BaseModel

from fedstride.common import limits
from fedstride.common.errors import FedstrideError
from fedstride.common.storage import files
from fedstride.common.storage.folder import refuse_loss, remember
from fedstride.coordinator.folder import CoordinatorFolder


class Refused(FedstrideError):
    """Why a credential gives no access."""


class Entry(BaseModel):
    name: str
    index: int
    key: str | None = None
    """Fingerprint of the one key that may act as this site."""
    invitation: str | None = None
    """Fingerprint of its newest invitation's key."""
    expires: float = 0.0
    spent: bool = False

    @property
    def revoked(self) -> bool:
        return self.key is None and self.invitation is None

    def check_invitation(self, fingerprint: str) -> None:
        if fingerprint != self.invitation:
            raise Refused("this invitation was revoked, or replaced by a newer one")

    def check_unused(self) -> None:
        if self.spent:
            raise Refused("this invitation was already used")
        if time.time() > self.expires:
            raise Refused("this invitation has expired")

    # What certificates say. Names stay out: X.509 would limit their length and alphabet.
    @property
    def worker_subject(self) -> str:
        return f"worker {self.index}"

    @property
    def invitation_subject(self) -> str:
        return f"invitation {self.index}"


class _SiteList(BaseModel):
    sites: list[Entry] = []


class Sites:
    def __init__(self, state: CoordinatorFolder) -> None:
        self._state = state.federation
        self._version: object = None
        self.entries: list[Entry] = []
        self.refresh()

    def refresh(self) -> None:
        if self._state.sites.exists():
            if (version := files.version(self._state.sites)) != self._version:
                self.entries = files.read_record(self._state.sites, _SiteList).sites
                self._version = version
        else:
            refuse_loss(self._state.sites)

    def invite(self, name: str, invitation: str, hours: float) -> Entry:
        """Adds a site. One invited again keeps its place, and its key until it enrols again."""
        is_plain = name.isprintable() and name == name.strip()
        if not (is_plain and 0 < len(name) <= limits.SITE_NAME_LENGTH):
            raise FedstrideError(
                f"A site's name is 1 to {limits.SITE_NAME_LENGTH} printable characters with no "
                f"space at either end, and {name!r:.80} is not."
            )
        if not math.isfinite(hours):  # JSON could not hold it
            raise FedstrideError(f"An invitation lasts a number of hours, not {hours}.")
        with self._editing() as entries:
            entry = next((entry for entry in entries if entry.name == name), None)
            if entry is None:
                if len(entries) == limits.SITES:
                    raise FedstrideError(f"A federation has at most {limits.SITES} sites.")
                entries.append(entry := Entry(name=name, index=len(entries)))
            entry.invitation, entry.spent = invitation, False
            entry.expires = time.time() + hours * 3600
        return entry

    def revoke(self, name: str) -> None:
        with self._editing() as entries:
            by_name = {entry.name: entry for entry in entries}
            if name not in by_name:
                nearest = difflib.get_close_matches(name, by_name, n=1, cutoff=0)
                hint = f" The nearest is {nearest[0]}." if nearest else ""
                raise FedstrideError(f"No site is named {name}.{hint}")
            by_name[name].key = by_name[name].invitation = None

    def enrol(self, index: int, invitation: str, key: str) -> None:
        """Spends the invitation. The same key may ask again, since an answer may be lost."""
        with self._editing() as entries:
            entry = entries[index]
            entry.check_invitation(invitation)
            if not (entry.spent and entry.key == key):
                entry.check_unused()
            entry.key, entry.spent = key, True

    @contextmanager
    def _editing(self) -> Iterator[list[Entry]]:
        with self._state.editing():
            refuse_loss(path := self._state.sites)
            edited = files.read_record(path, _SiteList) if path.exists() else _SiteList()
            yield edited.sites
            files.write_record(path, edited)
            remember(path)
        self._version = None  # a reused inode within one clock tick would look unchanged
        self.refresh()
