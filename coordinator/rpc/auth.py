"""Checks every call: who is calling, whether they still may, and how often."""

import asyncio
import itertools
import time
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import grpc
from cryptography import x509

from fedstride.common import limits
from fedstride.common.errors import FedstrideError, describe
from fedstride.common.logs import log
from fedstride.common.transport.credentials import fingerprint
from fedstride.coordinator.membership.site_table import Refused
from fedstride.coordinator.membership.sites import Sites

type Context = grpc.aio.ServicerContext[Any, Any]
type _Body[Result] = Callable[[Any, Context, Caller], Coroutine[Any, Any, Result]]

REVOKED = "this worker's access was revoked, or its site has enrolled another worker"


class Abort(Exception):
    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        self.code, self.details = code, details


@dataclass(frozen=True)
class Caller:
    name: str
    index: int
    key: str
    certificate: x509.Certificate


@dataclass
class _Call:
    caller: Caller
    task: asyncio.Task[Any]
    ending: Abort | None = None

    def end(self, code: grpc.StatusCode, details: str) -> None:
        if not self.ending:
            self.ending = Abort(code, details)
            self.task.cancel()


class Auth:
    """Admits one call of each method for each site; a new one ends the one before."""

    def __init__(self, sites: Sites, on_failure: Callable[[Exception, str | None], None]) -> None:
        self._sites, self._on_failure = sites, on_failure
        self._calls: dict[tuple[str, str], _Call] = {}
        self._allowances: dict[str, tuple[float, float]] = {}

    async def serve[Result](
        self, method: str, body: _Body[Result], request: Any, context: Context
    ) -> Result:
        try:
            caller = self._identify(context, enrolling=method == "Enrol")
            return await self._run(method, caller, partial(body, request, context))
        except Refused as refusal:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, str(refusal))
        except Abort as abort:
            await context.abort(abort.code, abort.details)

    def verify(self, context: Context) -> Caller:
        """Identify a worker or an unused invitation, without ending any call or spending it."""
        [pem] = context.auth_context()["x509_pem_cert"]
        is_invitation = _parse(pem)[1].startswith("invitation ")
        caller = self._identify(context, enrolling=is_invitation)
        if is_invitation:
            self._sites.entries[caller.index].check_unused()
        return caller

    def charge(self, key: str) -> None:
        """Take one token from the key's bucket, for a call or a heartbeat."""
        now = time.monotonic()
        left, since = self._allowances.get(key, (limits.CALL_BURST, now))
        left = min(limits.CALL_BURST, left + (now - since) * limits.CALLS_PER_SECOND)
        if left < 1:
            reason = f"over {limits.CALLS_PER_SECOND} calls and heartbeats a second"
            raise Abort(grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
        self._allowances[key] = left - 1, now

    def refill(self, name: str) -> None:
        """Refill a site's bucket when it gets new work, so that quick rounds are not limited."""
        if call := self._calls.get((name, "Attend")):
            self._allowances.pop(call.caller.key, None)

    def end_transfers(self, names: Iterable[str], why: str) -> list[asyncio.Task[Any]]:
        slots = itertools.product(names, ("Download", "Upload"))
        calls = [self._calls[slot] for slot in slots if slot in self._calls]
        for call in calls:
            call.end(grpc.StatusCode.FAILED_PRECONDITION, why)
        return [call.task for call in calls]

    def end_revoked(self) -> None:
        """End the calls of revoked sites, since open connections outlive any revocation in TLS."""
        for (_, method), call in self._calls.items():
            if self._is_revoked(method, call.caller):
                call.end(grpc.StatusCode.PERMISSION_DENIED, REVOKED)

    def _is_revoked(self, method: str, caller: Caller) -> bool:
        return method != "Enrol" and self._sites.entries[caller.index].key != caller.key

    def _identify(self, context: Context, *, enrolling: bool) -> Caller:
        [pem] = context.auth_context()["x509_pem_cert"]
        certificate, subject, key = _parse(pem)
        self.charge(key)
        try:
            self._sites.refresh()
        except (FedstrideError, OSError) as error:
            raise self._stopping(error) from None
        number = subject.rpartition(" ")[2]
        if not number.isdecimal() or int(number) >= len(self._sites.entries):
            raise Refused("this certificate is not one of this federation's")
        entry = self._sites.entries[int(number)]
        if subject != (entry.invitation_subject if enrolling else entry.worker_subject):
            raise Refused("an invitation can only enrol, and only an invitation can")
        if enrolling:
            entry.check_invitation(key)
        elif key != entry.key:
            raise Refused(REVOKED)
        return Caller(entry.name, entry.index, key, certificate)

    async def _run[Result](
        self, method: str, caller: Caller, body: Callable[[Caller], Coroutine[Any, Any, Result]]
    ) -> Result:
        slot = caller.name, method
        while (earlier := self._calls.get(slot)) and not earlier.task.done():
            earlier.end(grpc.StatusCode.ABORTED, "another call with this identity took over")
            await asyncio.wait([earlier.task])
        if self._is_revoked(method, caller):  # while it waited
            raise Refused(REVOKED)
        # A task of its own, since gRPC sends no status for a handler that is itself cancelled.
        task = asyncio.create_task(body(caller))
        call = self._calls[slot] = _Call(caller, task)
        try:
            return await task
        except asyncio.CancelledError:
            if call.ending:
                raise call.ending from None
            raise
        except OSError as error:
            raise self._stopping(error, caller.name) from None
        except Abort, Refused, grpc.aio.BaseError:
            raise
        except Exception as error:  # its text may name this host's paths, so it stays here
            log.warning("%s of %s failed: %s", method, caller.name, describe(error))
            raise Abort(grpc.StatusCode.UNKNOWN, f"Unexpected {type(error).__name__}") from None
        finally:
            if self._calls.get(slot) is call:
                del self._calls[slot]

    def _stopping(self, error: Exception, name: str | None = None) -> Abort:
        """Fail the run and the call, since the state folder has failed."""
        self._on_failure(error, name)
        return Abort(grpc.StatusCode.UNAVAILABLE, "the coordinator is stopping")


@lru_cache(maxsize=limits.SITES)
def _parse(pem: bytes) -> tuple[x509.Certificate, str, str]:
    certificate = x509.load_pem_x509_certificate(pem)
    subject = certificate.subject.rfc4514_string().removeprefix("CN=")
    return certificate, subject, fingerprint(certificate.public_key())
