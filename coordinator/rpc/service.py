"""The gRPC server: its methods, of which it serves the two without tensors, and its ports."""

import asyncio
import errno
import resource
import socket
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from grpc_health.v1 import health, health_pb2_grpc

from fedstride.common import limits
from fedstride.common.errors import FedstrideError
from fedstride.common.transport.address import Address
from fedstride.common.transport.credentials import fingerprint
from fedstride.common.transport.grpc_io import SERVICE, keepalive_options, reader
from fedstride.coordinator.connections import Connections
from fedstride.coordinator.loop import in_thread
from fedstride.coordinator.membership.authority import Authority
from fedstride.coordinator.membership.sites import Enrolment
from fedstride.coordinator.rpc.attendance import Attendance
from fedstride.coordinator.rpc.auth import Abort, Caller, Context
from fedstride.coordinator.rpc.transfers import Transfers
from fedstride.proto import federation_pb2 as pb


class Service:
    def __init__(self, connections: Connections, authority: Authority) -> None:
        self._connections, self._authority = connections, authority
        self._enrolments: list[Enrolment] = []
        self._enrolling = asyncio.Lock()

    def handler(self) -> grpc.GenericRpcHandler:
        """A handler to replace the generated one, since transfers frame their own chunks."""
        serve, transfers = self._connections.auth.serve, Transfers(self._connections)
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Enrol": grpc.unary_unary_rpc_method_handler(
                partial(serve, "Enrol", self._enrol),
                pb.EnrolRequest.FromString,
                pb.Certificate.SerializeToString,
            ),
            "Attend": grpc.stream_stream_rpc_method_handler(
                partial(serve, "Attend", self._attend),
                pb.Heartbeat.FromString,
                pb.Directive.SerializeToString,
            ),
            "Download": grpc.unary_stream_rpc_method_handler(
                partial(serve, "Download", transfers.download), pb.DownloadRequest.FromString
            ),
            "Upload": grpc.stream_stream_rpc_method_handler(
                partial(serve, "Upload", transfers.upload),
                reader(pb.UploadPart),
                pb.UploadReply.SerializeToString,
            ),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    async def _enrol(self, request: pb.EnrolRequest, _: Context, caller: Caller) -> pb.Certificate:
        key, sites = _requested_key(request.signing_request), self._connections.sites
        self._enrolments.append(own := Enrolment(caller.index, caller.key, fingerprint(key)))
        async with self._enrolling:  # those that come during one write share the next
            if not own.is_decided:
                others = [each for each in self._enrolments if each is not own]
                self._enrolments = []
                await in_thread(sites.enrol, [*others, own])
        if own.refusal:
            raise own.refusal
        subject = sites.entries[caller.index].worker_subject
        return pb.Certificate(chain=self._authority.certify_worker(subject, key).encode())

    async def _attend(self, _: object, context: Context, caller: Caller) -> None:
        await Attendance(self._connections, self._authority, context, caller).serve()


def _requested_key(signing_request: bytes) -> CertificatePublicKeyTypes:
    with suppress(ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        request = x509.load_der_x509_csr(signing_request)
        key = request.public_key()
        is_p256 = isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name == "secp256r1"
        if is_p256 and request.is_signature_valid:
            return key
    raise Abort(grpc.StatusCode.INVALID_ARGUMENT, "not a signing request for a P-256 key")


def listen_for_workers(
    address: Address, authority: Authority, lease: float, earlier_port: int | None
) -> tuple[grpc.aio.Server, Address]:
    """Serve with mutual TLS. For port 0, try `earlier_port` first, since workers look there."""
    connections = min(limits.CONNECTIONS, _raise_descriptor_limit() * 2 // 3)
    server = grpc.aio.server(
        options=[
            # A long timeout, since a ping may wait behind chunks. Leases find dead workers.
            *keepalive_options(lease, least_timeout=limits.CHUNK_SECONDS),
            ("grpc.http2.min_ping_interval_without_data_ms", 500),
            # Left to probe, gRPC would let each upload run tens of megabytes ahead of the spool.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", limits.UPLOAD_WINDOW),
            ("grpc.so_reuseport", 0),  # or two coordinators would share a port silently
            ("grpc.max_concurrent_streams", limits.STREAMS_PER_CONNECTION),
            ("grpc.max_allowed_incoming_connections", connections),
            # After a restart all workers call at once, and each that is dropped costs a handshake.
            ("grpc.server.max_pending_requests", limits.SITES),
            ("grpc.server.max_pending_requests_hard_limit", limits.CONNECTIONS),
            ("grpc.server_max_unrequested_time_in_server", 120),  # seconds
            ("grpc.max_connection_idle_ms", 3_600_000),  # with no call, so never a worker's stream
            ("grpc.server_handshake_timeout_ms", 20_000),
        ]
    )
    key, chain = authority.server_identity()
    credentials = grpc.ssl_server_credentials(
        [(key.encode(), chain.encode())], authority.root.encode(), require_client_auth=True
    )
    earlier = address._replace(port=earlier_port or 0)
    if address.port == 0 and earlier.port and not _bind_error(earlier):
        address = earlier
    return server, _bind(server, address, credentials)


def listen_for_health_checks(address: Address) -> grpc.aio.Server:
    """Serve health checks in plain text, as Kubernetes needs. They say only that it is up."""
    server = grpc.aio.server(
        options=[("grpc.so_reuseport", 0), ("grpc.max_allowed_incoming_connections", 64)]
    )
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    _bind(server, address, grpc.insecure_server_credentials())
    return server


def _bind(
    server: grpc.aio.Server, address: Address, credentials: grpc.ServerCredentials
) -> Address:
    # Asked first, since gRPC gives no cause, and is content with one of a name's addresses.
    if not (error := _bind_error(address)):
        with suppress(RuntimeError):
            return address._replace(port=server.add_secure_port(str(address), credentials))
    raise FedstrideError(f"Cannot listen on {address}: {error or 'gRPC could not bind it'}.")


def _bind_error(address: Address) -> str | None:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return "the port is already in use. Stop what holds it, or choose another"
        return str(error.strerror)
    return None


def _raise_descriptor_limit() -> int:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    wanted = 2 * limits.CONNECTIONS
    with suppress(ValueError):  # macOS has a ceiling below its hard limit
        soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
