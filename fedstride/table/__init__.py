"""Classification and regression on each site's CSV, Parquet or xlsx file, with no code."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedstride.table.task import Table

__all__ = ["Table"]


def __getattr__(name: str) -> object:
    """Writing a job needs no torch, whose import would take most of its time."""
    if name == "Table":
        from fedstride.table.task import Table

        return Table
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
