"""A file that arrives in chunks, over as many tries as the link needs."""

import os
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from fedstride.common.storage import files
from fedstride.common.storage.blobs import CHUNK, Bytes, Hasher, read_chunks

_QUICK = 2.0  # seconds: a transfer that is cheap to repeat


class SpareFiles:
    """Files that are no longer needed. Writing over one is twice as fast as growing a new one."""

    def __init__(self) -> None:
        self._paths: list[Path] = []

    def restock(self, retired: Iterable[Path]) -> None:
        """Makes spares of the `retired` files, and deletes those that were spares already."""
        self._paths = []
        for path in list(retired):
            if path.name.startswith("spare-"):
                path.unlink()
            else:
                self._paths.append(path.replace(path.with_name(f"spare-{secrets.token_hex(8)}")))

    def move_to(self, path: Path) -> bool:
        """Renames a spare to `path`. False if there is none."""
        with suppress(IndexError):  # not checked first, since threads take spares at once
            self._paths.pop().replace(path)
            return True
        return False


class PartialFile:
    """Resumes after the last whole chunk that is there, which it first shows to `replay`.

    A kill can leave a spare's old bytes after the new ones. The digest then fails, as it does
    for any damage, and the next try starts afresh.
    """

    def __init__(
        self,
        path: Path,
        size: int,
        spares: SpareFiles,
        replay: Callable[[Bytes], None] | None = None,
    ) -> None:
        self.path, self.hasher = path, Hasher()
        self._is_spare = not path.exists() and spares.move_to(path)
        self._slow_from = time.monotonic() + _QUICK
        if not self._is_spare:
            with files.open_private(path, "ab") as file:
                file.truncate(size if file.tell() >= size else file.tell() // CHUNK * CHUNK)
            for chunk in read_chunks(path):
                self.hasher.add(chunk)
                if replay:
                    replay(chunk)
        self.resumed_at = self.hasher.size

    def add(self, chunk: Bytes) -> None:
        with files.open_private(self.path, "r+b") as file:
            file.seek(self.hasher.size)
            file.write(chunk)
        self.hasher.add(chunk)
        if time.monotonic() > self._slow_from:  # so worth resuming even after a kill
            self.settle()

    def settle(self) -> None:
        """Drop what is left of the spare, so that the file's length says how much has come."""
        if self._is_spare:
            self._is_spare = False
            os.truncate(self.path, self.hasher.size)
