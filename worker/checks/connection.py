"""Checks the route to the coordinator, and the site's identity there."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import grpc
from cryptography import x509

from fedstride.common.errors import FedstrideError
from fedstride.common.transport.address import Endpoint
from fedstride.common.transport.credentials import Credential
from fedstride.common.transport.grpc_io import SITE_NAME_KEY
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.rpc.channel import open_channel
from fedstride.worker.rpc.diagnosis import own_certificate, route_failure
from fedstride.worker.rpc.identity import Identity
from fedstride.worker.rpc.route import Route


class ConnectionChecks:
    """Each check returns what it found, or raises. `name` and `index` follow from `identity`."""

    def __init__(
        self,
        state: WorkerFolder,
        invitation: Callable[[], Credential | None],
        coordinator: Endpoint | None,
    ) -> None:
        self._state, self._invitation, self._coordinator = state, invitation, coordinator
        self.name, self.index = "site", 0

    def route(self) -> str:
        route = Route.to(self._credential.address)
        if cause := route_failure(self._credential):
            raise FedstrideError(f"{route}: {cause.text}")
        return f"the coordinator answers at {route}"

    def identity(self) -> str:
        if not self._state.identity.exists():
            return self._verify(self._credential, "the invitation of {} can be used")
        try:
            return self._verify(self._credential, "enrolled as {}")
        except FedstrideError:  # a worker would now try a new invitation too
            with suppress(FedstrideError, OSError):
                if offered := self._offered():
                    return self._verify(offered, "{} can enrol again with its new invitation")
            raise

    @cached_property
    def _credential(self) -> Credential:
        if self._state.identity.exists():
            return Identity(self._state, lambda: None, self._coordinator).credential
        if offered := self._offered():
            return offered
        raise FedstrideError(
            f"{self._state.path} holds no identity, so the coordinator is unknown; ask its "
            "operator for an invitation, and pass --invite FILE"
        )

    def _offered(self) -> Credential | None:
        if (offered := self._invitation()) and self._coordinator:
            return offered.model_copy(update={"address": str(self._coordinator)})
        return offered

    def _verify(self, credential: Credential, finding: str) -> str:
        """Ask the coordinator about a credential, by a call that ends no other."""
        certificate = x509.load_pem_x509_certificate(credential.chain.encode())
        self.index = int(certificate.subject.rfc4514_string().rpartition(" ")[2])
        try:
            with open_channel(credential) as channel:
                check: grpc.UnaryUnaryMultiCallable[bytes, bytes]
                check = channel.unary_unary("/grpc.health.v1.Health/Check")
                _, call = check.with_call(b"", timeout=30)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                return "its certificate is accepted; this coordinator is too old to say more"
            if error.code() == grpc.StatusCode.PERMISSION_DENIED:
                raise FedstrideError(
                    f"{error.details()}; ask the coordinator's operator for a new invitation"
                ) from None
            raise FedstrideError(own_certificate(credential).text) from None
        for key, value in call.trailing_metadata():
            if key == SITE_NAME_KEY and isinstance(value, bytes):
                self.name = value.decode()
        return finding.format(self.name)
