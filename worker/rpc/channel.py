"""Connections to the coordinator: whether and when to try a call again, and why one fails."""

import secrets
import socket
import ssl
import time
from datetime import UTC, datetime
from typing import NamedTuple

import grpc
from cryptography import x509

from fedstride.common.errors import SharedError
from fedstride.common.logs import log
from fedstride.common.transport.address import Address
from fedstride.common.transport.credentials import Credential
from fedstride.common.transport.grpc_io import keepalive_options

DEFAULT_LEASE = 30.0
TRIES = 3  # in a row, of what fails for a reason other than the link

_VERSIONS = "Check that both hosts run the same version of fedstride."
# A broken link or the limit on calls gives some of these codes too, so the text must tell.
_PERMANENT = [
    (grpc.StatusCode.UNIMPLEMENTED, "", _VERSIONS),
    (grpc.StatusCode.INVALID_ARGUMENT, "", _VERSIONS),
    (grpc.StatusCode.INTERNAL, "serializing", _VERSIONS),
    (grpc.StatusCode.RESOURCE_EXHAUSTED, "larger than max", "A message may hold 4 MiB."),
    (grpc.StatusCode.UNKNOWN, "Unexpected ", "See the coordinator's log."),
    (grpc.StatusCode.UNKNOWN, "Exception iterating requests", "See this worker's log."),
]
_NOT_YET_VALID, _EXPIRED = 9, 10  # OpenSSL's X509_V_ERR_CERT_ codes
_PROBE_SECONDS = 2.0


def open_channel(credential: Credential, lease: float = DEFAULT_LEASE) -> grpc.Channel:
    """A connection of its own. Callers retry with a new one, so gRPC's back-off never applies."""
    return grpc.secure_channel(*channel_arguments(credential, lease))


def channel_arguments(
    credential: Credential, lease: float
) -> tuple[str, grpc.ChannelCredentials, list[tuple[str, int | str]]]:
    options: list[tuple[str, int | str]] = [
        *keepalive_options(lease),
        ("grpc.default_authority", credential.server_name),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_retries", 0),  # which would buffer what it sends
        ("grpc.enable_http_proxy", int(not Address.parse(credential.address).is_loopback)),
    ]
    tls = grpc.ssl_channel_credentials(
        credential.root.encode(), credential.key.encode(), credential.chain.encode()
    )
    return f"dns:///{credential.address}", tls, options


def pause_after(failures: int) -> float:
    """Seconds, at most 2. The jitter leaves alone the generators that training is seeded by."""
    return min(0.05 * 2.0 ** min(failures, 6), 2.0) * secrets.SystemRandom().uniform(0.5, 1)


class PermanentErrors:
    """Counts the failures of one call that no retry can cure. A broken link is never one."""

    def __init__(self, call: str) -> None:
        self._call, self._in_a_row = call, 0

    def count(self, error: Exception) -> bool:
        """Whether `error` is one of them. Raises at the last of `TRIES` in a row."""
        if isinstance(error, grpc.RpcError):
            for code, text, advice in _PERMANENT:
                if error.code() == code and text in (error.details() or ""):
                    self._in_a_row += 1
                    if self._in_a_row < TRIES:
                        return True
                    raise SharedError(
                        f"{self._call} failed {TRIES} times with {code.name}: "
                        f"{error.details()!r:.300}. {advice}"
                    ) from None
        self._in_a_row = 0
        return False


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
    address = Address.parse(credential.address)
    try:
        connection = socket.create_connection(address, _PROBE_SECONDS)
    except socket.gaierror, UnicodeError:
        return Cause(f"the name {address.host} does not resolve; check DNS, or pass --coordinator")
    except ConnectionRefusedError:
        return Cause(f"nothing listens on port {address.port}; is the coordinator up?")
    except OSError as error:
        cause = error.strerror or "timed out"
        return Cause(f"no answer from port {address.port} ({cause}); check routes and firewalls")
    with connection:
        return _handshake(connection, credential) or _own_certificate(credential)


def _handshake(connection: socket.socket, credential: Credential) -> Cause | None:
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
            "the certificate there is not that of the coordinator that invited this worker",
            is_credential=True,
        )
    except OSError:
        return Cause("the port is open, but no coordinator answers on it")
    return None


def _own_certificate(credential: Credential) -> Cause:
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
