"""The invited sites and their keys, which commands edit beside a running coordinator."""

import difflib
import math
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from fedstride.common import limits
from fedstride.common.errors import FedstrideError
from fedstride.common.storage import files
from fedstride.common.storage.folder import refuse_loss, remember
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.membership import site_table
from fedstride.coordinator.membership.site_table import Entry, Refused, SiteTable

_SETTLED = 2.0  # seconds, after which any file system gives a new write another time


@dataclass(eq=False)
class Enrolment:
    """A request to trade a site's invitation for a key. Both are given by fingerprint."""

    index: int
    invitation: str
    key: str
    is_decided: bool = False
    refusal: Refused | None = None

    def apply(self, table: SiteTable) -> None:
        """Spends the invitation. The same key may ask again, since an answer may be lost."""
        entry = table.at(self.index)
        try:
            entry.check_invitation(self.invitation)
            if not (entry.spent and entry.key == self.key):
                entry.check_unused()
        except Refused as refusal:
            self.refusal = refusal
        else:
            table.put(replace(entry, key=self.key, spent=True))


class Sites:
    """A copy of the sites in memory. Keeping it current costs only as much as has changed."""

    def __init__(self, state: CoordinatorFolder) -> None:
        self._state = state.federation
        self.entries: list[Entry] = []
        self.changes = 0
        """Grows whenever the entries change."""
        self._revision = 0
        self._version: object = None
        self._is_settled = self._is_enrolling = False
        self._reading = threading.Lock()
        self.refresh()

    def refresh(self) -> None:
        if self._is_enrolling:  # nobody else can write meanwhile, so do not wait for the disk
            return
        state = self._state
        with self._reading:
            if not state.sites.exists():
                refuse_loss(state.sites)
                with suppress(FileNotFoundError):
                    self.entries = site_table.read_format_1(state.format_1_sites)
                    return
                refuse_loss(state.format_1_sites)
                if not state.sites.exists():  # or else it was migrated just now
                    return
            if not (self._is_settled and files.version(state.sites) == self._version):
                with site_table.transaction(state.sites) as table:
                    self._catch_up(table)

    def _catch_up(self, table: SiteTable) -> None:
        path = self._state.sites
        version, age = files.version(path), time.time() - path.stat().st_mtime
        if self._version and table.revision > self._revision:
            for entry in table.changed_after(self._revision):
                self.entries[entry.index : entry.index + 1] = [entry]
            self.changes += 1
        elif version != self._version:  # it is new to us, or no edit of ours has changed it
            self.entries = table.all()
            self.changes += 1
        self._revision, self._version, self._is_settled = table.revision, version, age > _SETTLED

    def enrol(self, enrolments: Collection[Enrolment]) -> None:
        """Decides on each, in one transaction."""
        with self._state.editing():
            self.refresh()
            self._is_enrolling = True
            try:
                with site_table.transaction(self._state.sites, writes=True) as table:
                    for enrolment in enrolments:
                        enrolment.apply(table)
            finally:
                self._is_enrolling = False
            self.refresh()
        for enrolment in enrolments:
            enrolment.is_decided = True


def check_name(name: str) -> None:
    is_plain = name.isprintable() and name == name.strip()
    if not (is_plain and 0 < len(name) <= limits.SITE_NAME_LENGTH):
        raise FedstrideError(
            f"A site's name is 1 to {limits.SITE_NAME_LENGTH} printable characters with no "
            f"space at either end, and {name!r:.80} is not."
        )


def add_invitations(
    state: CoordinatorFolder, invitations: Mapping[str, str], hours: float
) -> list[Entry]:
    """Adds all of these sites, by name and invitation, or none.

    One that is invited again keeps its place, and its key until it enrols again.
    """
    for name in invitations:
        check_name(name)
    if not math.isfinite(expires := time.time() + hours * 3600):
        raise FedstrideError(f"An invitation lasts a number of hours, not {hours}.")
    entries = []
    with _editing(state.federation) as table:
        for name, invitation in invitations.items():
            entry = table.named(name) or Entry(name, table.count)
            if entry.index >= limits.SITES:
                raise FedstrideError(f"A federation has at most {limits.SITES} sites.")
            entries.append(replace(entry, invitation=invitation, expires=expires, spent=False))
            table.put(entries[-1])
    return entries


def revoke(state: CoordinatorFolder, name: str) -> None:
    by_name = {entry.name: entry for entry in Sites(state).entries}
    if name not in by_name:
        nearest = difflib.get_close_matches(name, by_name, n=1, cutoff=0)
        hint = f" The nearest is {nearest[0]}." if nearest else ""
        raise FedstrideError(f"No site is named {name}.{hint}")
    with _editing(state.federation) as table:
        table.put(replace(table.at(by_name[name].index), key=None, invitation=None))


@contextmanager
def _editing(state: CoordinatorFolder) -> Iterator[SiteTable]:
    state.migrate()
    with state.editing():
        refuse_loss(state.sites)
        if not state.sites.exists():
            site_table.create(state.sites, [])
        remember(state.sites)
        with site_table.transaction(state.sites, writes=True) as table:
            yield table
