"""What can go wrong with a site's file, and who may hear of it."""

from collections.abc import Iterator
from contextlib import contextmanager

from fedstride.common.errors import FedstrideError, SharedError
from fedstride.common.logs import log


class TableError(FedstrideError):
    """Quotes a site's path or cells, so it is for that site's eyes alone."""


@contextmanager
def kept_at_the_site() -> Iterator[None]:
    """A worker tells the coordinator the error that stops it, so the details go to its log."""
    try:
        yield
    except TableError as error:
        log.error("%s", error)
        raise SharedError("This site's table cannot be used; its own log says why.") from None
