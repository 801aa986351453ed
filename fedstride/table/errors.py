"""What can go wrong with a site's file, and who may hear of it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log

_LIBRARIES = {"chardet", "clevercsv", "pandas", "pyarrow", "python_calamine", "xlsxwriter"}


class TableError(FedstrideError):
    """Quotes a site's path or cells, so it is for that site's eyes alone."""


@contextmanager
def kept_at_the_site() -> Iterator[None]:
    """A worker tells the coordinator the error that stops it, so the details go to its log."""
    try:
        yield
    except TableError as error:
        log.error("%s", error)
        raise FedstrideError("This site's table cannot be used; its own log says why.") from None


@contextmanager
def needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        library = (error.name or "").partition(".")[0]
        if library not in _LIBRARIES:
            raise
        if getattr(sys, "frozen", False):
            raise FedstrideError(
                f"This table needs {library}, which this worker binary lacks. Export it as CSV, "
                "or build a binary that includes it."
            ) from None
        raise FedstrideError(
            f'Tables need {library}. In a clone of fedstride, run: pip install ".[table]"'
        ) from None
