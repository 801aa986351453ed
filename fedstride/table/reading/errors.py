"""What can go wrong with a site's file."""

from fedstride.common.errors import FedstrideError


class TableError(FedstrideError):
    """Quotes a site's path or cells, so it is for that site's eyes alone."""
