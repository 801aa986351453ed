"""The sites on disk: one SQLite table, with a row for each.

It keeps a rollback journal and no write-ahead log, so that at rest it is one file, which can be
read in a read-only folder. Only SQLite may open it: closing any other descriptor of the file would
release the locks of the whole process.
"""

import errno
import hashlib
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fedstride.common.errors import FedstrideError
from fedstride.common.storage import files

_SCHEMA = """
CREATE TABLE sites (
    name TEXT NOT NULL UNIQUE,
    position INTEGER PRIMARY KEY,
    key TEXT,
    invitation TEXT,
    expires REAL NOT NULL,
    spent INTEGER NOT NULL,
    revision INTEGER NOT NULL,  -- of the table, when this row last changed
    digest BLOB NOT NULL  -- of the other columns, since SQLite keeps no checksums
);
CREATE INDEX by_revision ON sites (revision);
"""
_BUSY_SECONDS = 30
_SYSTEM_ERRORS = {
    sqlite3.SQLITE_FULL: errno.ENOSPC,
    sqlite3.SQLITE_READONLY: errno.EACCES,
    sqlite3.SQLITE_CANTOPEN: errno.EACCES,
    sqlite3.SQLITE_PERM: errno.EACCES,
    sqlite3.SQLITE_IOERR: errno.EIO,
    sqlite3.SQLITE_BUSY: errno.EBUSY,
}


class Refused(FedstrideError):
    """Why a credential gives no access."""


@dataclass(frozen=True, slots=True)
class Entry:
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


class SiteTable:
    """The table, within one transaction."""

    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        self._database, self._path = database, path
        self.revision, self.count = database.execute(
            "SELECT (SELECT coalesce(max(revision), 0) FROM sites),"
            " (SELECT coalesce(max(position) + 1, 0) FROM sites)"
        ).fetchone()
        self._next_revision = self.revision + 1

    def all(self) -> list[Entry]:
        """Every site, in order of index, after a check of the whole file."""
        entries = self._select("ORDER BY position")
        [verdict] = self._database.execute("PRAGMA integrity_check(1)").fetchone()
        [page] = self._database.execute("PRAGMA page_size").fetchone()
        if verdict != "ok" or len(entries) != self.count or self._path.stat().st_size % page:
            raise files.damaged(self._path)
        return entries

    def changed_after(self, revision: int) -> list[Entry]:
        return sorted(self._select("WHERE revision > ?", revision), key=lambda each: each.index)

    def named(self, name: str) -> Entry | None:
        return next(iter(self._select("WHERE name = ?", name)), None)

    def at(self, index: int) -> Entry:
        if not (found := self._select("WHERE position = ?", index)):
            raise files.damaged(self._path)
        return found[0]

    def put(self, entry: Entry) -> None:
        self.revision, self.count = self._next_revision, max(self.count, entry.index + 1)
        site = entry.name, entry.index, entry.key, entry.invitation
        row = *site, float(entry.expires), int(entry.spent), self.revision
        self._database.execute(
            "REPLACE INTO sites VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (*row, _digest(row))
        )

    def _select(self, clause: str, *values: object) -> list[Entry]:
        rows = self._database.execute(f"SELECT * FROM sites {clause}", values).fetchall()
        if any(row[-1] != _digest(row[:-1]) for row in rows):
            raise files.damaged(self._path)
        return [
            Entry(name, index, key, invitation, expires, bool(spent))
            for name, index, key, invitation, expires, spent, _, _ in rows
        ]


@contextmanager
def transaction(path: Path, *, writes: bool = False) -> Iterator[SiteTable]:
    """Opens the table. What is put there is on the disk at the end, or else none of it is."""
    with _connected(path) as database:
        database.execute("PRAGMA synchronous = EXTRA")  # the journal's removal is the commit
        database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
        yield SiteTable(database, path)
        database.execute("COMMIT")


def create(path: Path, entries: Iterable[Entry]) -> None:
    """Makes the database, which appears whole or not at all."""
    with files.replacing(path) as draft:
        with files.open_private(draft, "wb"):  # a journal takes the database's permissions
            pass
        with _connected(draft) as database:
            database.executescript(
                f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; BEGIN; {_SCHEMA}"
            )
            table = SiteTable(database, draft)
            for entry in entries:
                table.put(entry)
            database.execute("COMMIT")
        path.with_name(f"{path.name}-journal").unlink(missing_ok=True)  # that of a lost database


class _SiteList(BaseModel):
    sites: list[Entry] = []


def read_format_1(path: Path) -> list[Entry]:
    return files.read_record(path, _SiteList).sites


@contextmanager
def _connected(path: Path) -> Iterator[sqlite3.Connection]:
    """Connects without creating the file, and names it in any error."""
    uri = f"{path.absolute().as_uri()}?mode=rw"  # which only reads, where it may not write
    try:
        with closing(
            sqlite3.connect(uri, timeout=_BUSY_SECONDS, uri=True, autocommit=True)
        ) as database:
            yield database
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        if number := _SYSTEM_ERRORS.get(getattr(error, "sqlite_errorcode", 0) & 0xFF):
            raise OSError(number, os.strerror(number), str(path)) from None
        raise files.damaged(path) from None


def _digest(row: tuple[Any, ...]) -> bytes:
    return hashlib.sha256(ascii(row).encode()).digest()[:16]
