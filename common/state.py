"""A state folder: private, marked with its format, and used by one process at a time."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from fedstride.common import files
from fedstride.common.errors import FedstrideError

FORMAT = 2
_LOCK_PATIENCE = 1.5  # seconds: a process that was just killed may not have let go yet


class Marker(BaseModel):
    role: Literal["coordinator", "worker"]
    format: int


class StateFolder:
    """Subclasses name their files, as attributes."""

    def __init__(self, path: Path, role: Literal["coordinator", "worker"]) -> None:
        self.path = path
        self._expected = Marker(role=role, format=FORMAT)
        self._marker = path / "fedstride.json"

    def exists(self) -> bool:
        if not self._marker.exists():
            return False
        found = files.read_record(self._marker, Marker)
        if found.role != self._expected.role:
            raise FedstrideError(
                f"{self.path} is a {found.role}'s state folder, not a {self._expected.role}'s."
            )
        if found.format > FORMAT:
            raise FedstrideError(
                f"{self.path} has format {found.format}, and this fedstride reads up to format "
                f"{FORMAT}. Upgrade fedstride."
            )
        return True

    def require(self) -> None:
        if not self.exists():
            raise FedstrideError(f"{self.path} is not a {self._expected.role}'s state folder.")

    def create(self) -> None:
        if self.exists():
            return
        files.make_folder(self.path)
        with self.editing():
            if self.exists():
                return
            for ours in vars(self).values():
                if isinstance(ours, Path) and ours != self.path and ours.exists():
                    raise FedstrideError(
                        f"{ours} is not fedstride's, and would be overwritten. "
                        "Choose another state folder."
                    )
            self.path.chmod(0o700)
            files.write_record(self._marker, self._expected)

    def editing(self) -> AbstractContextManager[None]:
        """For short changes that commands make beside the process that holds the folder."""
        return files.exclusively(self.path / "edit.lock")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the folder for this process, and moves it to the present format."""
        # Unlike flock, lockf does not pass to DataLoader processes, which can outlive a kill.
        with files.open_lock(self.path / "lock") as file:
            give_up = time.monotonic() + _LOCK_PATIENCE
            while not _try_lock(file.fileno(), fcntl.LOCK_EX):
                if time.monotonic() > give_up:
                    raise FedstrideError(
                        f"{self.path} is in use by another process. Stop that one, or choose "
                        "another state folder."
                    )
                time.sleep(0.05)
            with self.editing():
                if files.read_record(self._marker, Marker).format < FORMAT:
                    files.write_record(self._marker, self._expected)
            yield

    def in_use(self) -> bool:
        """For other processes only: closing the file would release this process's own lock."""
        if not (self.path / "lock").exists():
            return False
        with (self.path / "lock").open("rb") as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.lockf(descriptor, kind | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
