"""A worker's record of the secure sums that it has helped to open."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from fedstride.common import files, state
from fedstride.common.masks import OPENED
from fedstride.worker.masking import Unsafe

_SIZE = 16  # bytes of a subject's hash, and then of its survivors'


class Openings:
    """Two sums over different workers would differ by someone's update, so none is opened twice."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def record(self, subjects: Iterable[str], survivors: set[int]) -> None:
        """Durably; or raises, if one of the `subjects` was opened over other survivors."""
        keys, value = list(map(_hash, subjects)), _hash(str(sorted(survivors)))
        state.refuse_loss(self._path)
        with files.open_private(self._path, "a+b") as file:
            file.truncate(file.tell() // (2 * _SIZE) * (2 * _SIZE))  # a crash may tear the last
            file.seek(0)
            records = file.read()
            if any(key in records and key + value not in records for key in keys):
                raise Unsafe(OPENED)
            file.writelines(key + value for key in keys if key not in records)
            file.flush()
            os.fsync(file.fileno())
        if not records:
            files.sync(self._path.parent)
        state.remember(self._path, self._path.read_bytes())


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:_SIZE]
