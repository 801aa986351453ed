"""Finds out why the coordinator cannot be reached, by trying each step of the way."""

import socket
import ssl
import time
from datetime import UTC, datetime
from typing import NamedTuple

from cryptography import x509

from fedstride.common.logs import log
from fedstride.common.transport.address import WebSocketAddress
from fedstride.common.transport.credentials import Credential
from fedstride.worker.rpc.proxy import Unreachable
from fedstride.worker.rpc.relay import relay_for
from fedstride.worker.rpc.route import OPEN_SECONDS, Route

_NOT_YET_VALID, _EXPIRED = 9, 10  # OpenSSL's X509_V_ERR_CERT_ codes
_PROBE_SECONDS = 2.0
_PAST_INSPECTION = (
    "ask IT to exempt {} from TLS inspection, or the coordinator's operator for a wss:// address"
)


class Cause(NamedTuple):
    text: str
    is_credential: bool = False
    """Waiting will not help, though a new invitation might."""


class Diagnosis:
    """Logs each new cause once, and probes no more often than is useful."""

    def __init__(self) -> None:
        self._cause: Cause | None = None
        self._next_probe = 0.0

    def after_failure(self, credential: Credential) -> Cause:
        if self._cause is None or time.monotonic() >= self._next_probe:
            cause = diagnose(credential)
            if cause != self._cause:
                log.warning("cannot reach %s: %s", credential.address, cause.text)
            self._cause, self._next_probe = cause, time.monotonic() + 5
        return self._cause


def diagnose(credential: Credential) -> Cause:
    return route_failure(credential) or own_certificate(credential)


def route_failure(credential: Credential) -> Cause | None:
    """Why no TLS handshake with the coordinator succeeds from here, if none does."""
    route = Route.to(credential.address)
    try:
        if isinstance(route.endpoint, WebSocketAddress):
            (relay := relay_for(route)).probe()
            connection = socket.create_connection(relay.address, OPEN_SECONDS)
        else:
            connection = route.connect(OPEN_SECONDS if route.proxy else _PROBE_SECONDS)
    except Unreachable as failure:
        return Cause(str(failure))
    with connection:
        return _handshake(connection, credential, route)


def _handshake(connection: socket.socket, credential: Credential, route: Route) -> Cause | None:
    # Nothing on the way can end the TLS that is inside a WebSocket.
    is_exposed = not isinstance(route.endpoint, WebSocketAddress)
    remedy = _PAST_INSPECTION.format(route.endpoint)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=credential.root)
    context.set_alpn_protocols(["h2"])
    try:
        context.wrap_socket(connection, server_hostname=credential.server_name).close()
    except ssl.SSLCertVerificationError as error:
        if error.verify_code in (_NOT_YET_VALID, _EXPIRED):
            return Cause(
                f"by this host's clock, which says {datetime.now(UTC):%Y-%m-%d}, the "
                f"authority's {error.verify_message}; set the clock if that is wrong"
            )
        return Cause(
            "the certificate there is not that of the coordinator that invited this worker"
            + f"; if the address is right, a proxy or firewall ends TLS, so {remedy}" * is_exposed,
            is_credential=True,
        )
    except OSError:
        return Cause(
            "the port is open, but no coordinator answers on it"
            + f"; if one is up, a proxy or firewall stops its TLS, so {remedy}" * is_exposed
        )
    return None


def own_certificate(credential: Credential) -> Cause:
    """Why a coordinator that can be reached drops this worker's connection."""
    until = x509.load_pem_x509_certificate(credential.chain.encode()).not_valid_after_utc
    if until < datetime.now(UTC):
        return Cause(
            f"this worker's certificate expired on {until:%Y-%m-%d}; pass a new --invite",
            is_credential=True,
        )
    return Cause(
        "the coordinator is up, but dropped the connection; if this lasts, it is full, or by its "
        f"clock this worker's certificate (valid until {until:%Y-%m-%d}) has expired"
    )
