"""What a round or a secure sum says should happen next, and why."""

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Wait:
    reason: str


@dataclass(frozen=True)
class Close:
    pass


@dataclass(frozen=True)
class Halt:
    reason: str


@dataclass(frozen=True)
class Retry:
    reason: str


Decision: TypeAlias = Wait | Close | Halt
