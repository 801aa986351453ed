"""A coordinator's sites and their open streams, and which running job each site is in."""

import asyncio
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fedstride.coordinator.membership.sites import Sites
from fedstride.coordinator.rpc.auth import Auth
from fedstride.proto import federation_pb2 as pb

if TYPE_CHECKING:
    from fedstride.coordinator.loop import Loop


@dataclass
class Stream:
    """A worker's Attend call. It serves one job at most, and ends when that job does."""

    changed: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when what the worker should be told may have changed."""
    heartbeat: pb.Heartbeat | None = None
    """The latest."""
    loop: Loop | None = None


class Connections:
    def __init__(self, sites: Sites) -> None:
        self.sites, self.auth = sites, Auth(sites, self.fail)
        self.streams: dict[str, Stream] = {}
        self.loops: list[Loop] = []
        """The running jobs. No site is in two."""
        self._changes = sites.changes

    def loop_of(self, name: str) -> Loop | None:
        return next((loop for loop in self.loops if loop.includes(name)), None)

    def add(self, loop: Loop) -> None:
        self.loops.append(loop)
        self._wake_streams()

    def remove(self, loop: Loop) -> None:
        self.loops.remove(loop)
        self._wake_streams()

    def review(self) -> None:
        """Take in the invitations and revocations that other commands have made."""
        self.sites.refresh()
        if self._changes != (changes := self.sites.changes):
            self._changes = changes
            self.auth.end_revoked()

    def fail(self, error: Exception, name: str | None) -> None:
        """Fail the job of the site whose call met the error, or else every job."""
        for loop in self.loops:
            if name is None or loop.includes(name):
                loop.fail(error)

    def _wake_streams(self) -> None:
        for stream in self.streams.values():
            stream.changed.set()
