"""The place where a worker's data lives."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Site:
    name: str
    data: Path | None
    """The path given to the worker."""
    index: int
    """From 0, in order of invitation."""
    count: int
    """How many sites the job has; always above `index`."""
