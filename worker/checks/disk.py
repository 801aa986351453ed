"""Checks that the state folder's disk has room, and supports fsync and locks."""

import fcntl
import shutil
import tempfile
from pathlib import Path

from fedstride.common.errors import FedstrideError
from fedstride.common.storage import files
from fedstride.worker.folder import WorkerFolder

# The anchor, the global and the next one; the update; the final model; and two generations of a
# site's state, which with Adam is twice the model.
_MOVING_COPIES = 9
_FROZEN_COPIES = 2  # as a blob, and in the final model
_LEAST_BYTES = 10**7


def check_disk(state: WorkerFolder, moving_bytes: int, frozen_bytes: int) -> str:
    """Works in a scratch folder, so that it disturbs no running worker."""
    path = state.path.absolute()
    try:
        if state.exists():
            state.check()
        nearest = next(folder for folder in (path, *path.parents) if folder.exists())
        with tempfile.TemporaryDirectory(prefix=".check-", dir=nearest) as scratch:
            _write_and_lock(Path(scratch, "probe"), path)
    except OSError as error:
        raise FedstrideError(
            f"{path} cannot be written and synced ({error.strerror}); ask IT for a folder on a "
            "local disk that this user owns"
        ) from None
    needed = _LEAST_BYTES + _MOVING_COPIES * moving_bytes + _FROZEN_COPIES * frozen_bytes
    held = sum(map(_size, state.globals.glob("*")))
    if (free := shutil.disk_usage(nearest).free) + held < needed:
        raise FedstrideError(
            f"{path} has {_amount(free)} free; ask IT for at least {_amount(needed)} there"
        )
    need = f", of which this model needs about {_amount(needed)}" * bool(moving_bytes)
    return f"{_amount(free)} is free{need}; fsync and locks work"


def _write_and_lock(probe: Path, folder: Path) -> None:
    files.write_file(probe, bytes(4096))
    try:
        with files.open_lock(probe) as file:
            for lock in (fcntl.flock, fcntl.lockf):
                lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                lock(file, fcntl.LOCK_UN)
    except OSError as error:
        raise FedstrideError(
            f"files in {folder} cannot be locked ({error.strerror}); ask IT for a folder on a "
            "local disk, or to turn on locking for this mount"
        ) from None


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:  # a running worker has removed it
        return 0


def _amount(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
