"""Classification and regression on each site's CSV, Parquet or xlsx file, with no code."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedstride.table.task import Table

__all__ = ["Table"]


def __getattr__(name: str) -> object:
    """Imports the task on demand: writing a job needs no torch, which is slow to import."""
    if name == "Table":
        from fedstride.table.task import Table

        return Table
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
