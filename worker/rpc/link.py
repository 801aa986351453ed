"""Keeps the stream to the coordinator open, on a thread of its own, whatever training does."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

import grpc

from fedstride.common.errors import FedstrideError
from fedstride.common.job.conflicts import WORKER_FEATURES
from fedstride.common.logs import log
from fedstride.proto import federation_pb2 as pb
from fedstride.proto.federation_pb2_grpc import FederationStub
from fedstride.worker.rpc.channel import (
    DEFAULT_LEASE,
    PermanentErrors,
    open_channel,
    pause_after,
)
from fedstride.worker.rpc.diagnosis import Diagnosis
from fedstride.worker.rpc.directives import Directives
from fedstride.worker.rpc.identity import Identity

_MANY_SITES = 2000


def beat_seconds(lease: float, sites: int) -> float:
    """The time between heartbeats: six to a lease, or three among very many sites."""
    return min(lease, 60) / (3 if sites > _MANY_SITES else 6)


def retry_seconds(failures: int, sites: int) -> float:
    """The pause before connecting again. Very many sites spread their handshakes over longer."""
    return pause_after(failures) * max(1, sites / _MANY_SITES)


class Link:
    def __init__(self, identity: Identity, *, asks: bool = False) -> None:
        self.directives = Directives()
        self.progress: Callable[[], pb.Progress | None] = lambda: None
        self._identity, self._asks = identity, asks
        self.lease = DEFAULT_LEASE
        self._sites = 1
        """How many the last job had."""
        self.channel: grpc.Channel | None = None
        """That of the latest stream. It may have been closed."""
        self._run_info: pb.RunInfo | None = None
        self._announced = pb.RunInfo(), pb.Heartbeat()
        """What each heartbeat says, for as long as the job is this one."""
        self._outgoing: queue.SimpleQueue[pb.Heartbeat | None] = queue.SimpleQueue()
        self._takeovers: deque[float] = deque(maxlen=3)
        self._permanent = PermanentErrors("The stream to the coordinator")
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="link", daemon=True)
        self._thread.start()

    def announce(self, run_info: pb.RunInfo, news: pb.Heartbeat) -> None:
        """Say that the site is ready for this job, waits, or has given it up."""
        if self._announced != (run_info, news):
            self._announced = run_info, news
            self._outgoing.put(self._heartbeat())

    def acknowledge_end(self) -> None:
        self._outgoing.put(pb.Heartbeat(dismissed=True))

    def close(self, last: pb.Heartbeat | None = None) -> None:
        """End the stream. If `last` says why, the coordinator need not wait out the lease."""
        self._closing = True
        if last is not None and last.leaving:
            self._outgoing.put(last)
        self._outgoing.put(None)
        if self._run_info is not None:
            self._thread.join(1.5)

    def _run(self) -> None:
        try:
            self._stay_connected()
        except BaseException as failure:
            self.directives.fail(failure)

    def _stay_connected(self) -> None:
        diagnosis, failures = Diagnosis(), 0
        while not self._closing:
            error = self._attend()
            was_up, self._run_info = self._run_info is not None, None
            if self._closing or error is None:
                continue
            if was_up:
                log.warning("lost the coordinator; trying again until it is back")
                diagnosis, failures = Diagnosis(), 0
            self._handle_error(error, None if was_up else diagnosis)
            time.sleep(retry_seconds(failures := failures + 1, self._sites))

    def _attend(self) -> grpc.RpcError | None:
        outgoing = self._outgoing = queue.SimpleQueue()
        outgoing.put(self._heartbeat())
        try:
            with open_channel(self._identity.credential, self.lease) as channel:
                self.channel = channel
                for message in FederationStub(channel).Attend(self._heartbeats(outgoing)):
                    if message.HasField("renewal"):
                        self._identity.renew(message.renewal.chain)
                    elif not message.HasField("run_info"):
                        if self._run_info is None:  # a standing coordinator has no job for the site
                            self._run_info = pb.RunInfo()
                            log.info("connected; the coordinator has no job for this site yet")
                        self.directives.post(self._run_info, message)
                    elif message.run_info.lease_seconds != self.lease:
                        self.lease = message.run_info.lease_seconds
                        break  # to connect again, with pings to suit it
                    else:
                        self._run_info, self._sites = message.run_info, message.run_info.site.count
                        log.info("connected as %s", message.run_info.site.name)
                        outgoing.put(self._heartbeat())
        except grpc.RpcError as error:
            return error
        finally:
            outgoing.put(None)
        return None

    def _handle_error(self, error: grpc.RpcError, diagnosis: Diagnosis | None) -> None:
        """Deal with the stream's error, and raise if trying again is pointless."""
        if self._permanent.count(error):
            return
        if error.code() == grpc.StatusCode.PERMISSION_DENIED:
            if not self._identity.enrol_again():
                raise FedstrideError(f"Refused: {error.details()}. Ask for a new invitation.")
        elif error.code() == grpc.StatusCode.ABORTED:
            # Once may be this process's own earlier stream, delayed on its way.
            self._takeovers.append(time.monotonic())
            if len(self._takeovers) == 3 and self._takeovers[-1] - self._takeovers[0] < 60:
                raise FedstrideError(
                    "Another worker is running with a copy of this identity. Give each worker its "
                    "own invitation and state folder."
                )
        elif diagnosis and diagnosis.after_failure(self._identity.credential).is_credential:
            self._identity.enrol_again()

    def _heartbeats(
        self, outgoing: queue.SimpleQueue[pb.Heartbeat | None]
    ) -> Iterator[pb.Heartbeat]:
        while True:
            try:
                heartbeat = outgoing.get(timeout=beat_seconds(self.lease, self._sites))
            except queue.Empty:
                heartbeat = self._heartbeat()
            if heartbeat is None:
                return
            heartbeat.features.extend(WORKER_FEATURES)
            yield heartbeat

    def _heartbeat(self) -> pb.Heartbeat:
        heartbeat, (run_info, news) = pb.Heartbeat(asks=self._asks), self._announced
        if run_info == self._run_info:
            heartbeat.MergeFrom(news)
            heartbeat.MergeFrom(pb.Heartbeat(progress=self.progress()))
        return heartbeat
