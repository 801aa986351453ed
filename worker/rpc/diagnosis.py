"""Says why the coordinator cannot be reached, which gRPC's own errors leave unclear."""

import socket
import ssl
import time
from datetime import datetime, timezone
from typing import NamedTuple

from cryptography import x509

from fedstride.common.logs import log
from fedstride.common.transport.address import Address
from fedstride.common.transport.credentials import Credential

_NOT_YET_VALID, _EXPIRED = 9, 10  # OpenSSL's X509_V_ERR_CERT_ codes
_PROBE_SECONDS = 2.0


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
    except (socket.gaierror, UnicodeError):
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
                f"by this host's clock, which says {datetime.now(timezone.utc):%Y-%m-%d}, the "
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
    if until < datetime.now(timezone.utc):
        return Cause(
            f"this worker's certificate expired on {until:%Y-%m-%d}; pass a new --invite",
            is_credential=True,
        )
    return Cause(
        "the coordinator is up, but dropped the connection; if this lasts, it is full, or by its "
        f"clock this worker's certificate (valid until {until:%Y-%m-%d}) has expired"
    )
