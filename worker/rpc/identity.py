"""The worker's own key and certificate, and how an invitation is traded for them."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from pydantic import BaseModel

from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log
from fedstride.common.storage import files
from fedstride.common.storage.folder import remember
from fedstride.common.transport.address import Endpoint
from fedstride.common.transport.credentials import (
    INVITATION_BYTES,
    INVITATION_PREFIX,
    Credential,
    SigningKey,
    key_to_pem,
    new_key,
)
from fedstride.proto import federation_pb2 as pb
from fedstride.proto.federation_pb2_grpc import FederationStub
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.rpc.channel import PermanentErrors, open_channel, pause_after
from fedstride.worker.rpc.diagnosis import Diagnosis


class _Record(BaseModel):
    credential: Credential
    invitation: str
    """The (public) certificate of the invitation that it was enrolled with."""


class Identity:
    """Loads or enrols. `invitation` is called only if needed, since its file may be long gone."""

    def __init__(
        self,
        state: WorkerFolder,
        invitation: Callable[[], Credential | None],
        address: Endpoint | None,
    ) -> None:
        self._state, self._invitation, self._address = state, invitation, address
        if state.identity.exists():
            self._record = files.read_record(state.identity, _Record)
        elif offered := invitation():
            self._enrol(offered)
        else:
            raise FedstrideError(
                f"{state.path} holds no identity yet. Pass --invite FILE, with the line that "
                "`fedstride invite` printed on the coordinator's host."
            )

    @property
    def credential(self) -> Credential:
        return self._redirect(self._record.credential)

    def renew(self, chain: bytes) -> None:
        credential = self._record.credential.model_copy(update={"chain": chain.decode()})
        self._save(_Record(credential=credential, invitation=self._record.invitation))
        log.info("certificate renewed")

    def enrol_again(self) -> bool:
        """Enrol with a new invitation, if there is one, and say whether there was."""
        try:
            offered = self._invitation()
        except FedstrideError, OSError:
            return False
        if offered is None or offered.chain == self._record.invitation:
            return False
        self._enrol(offered)
        return True

    def _enrol(self, invitation: Credential) -> None:
        key = self._new_key()
        builder = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
        signed = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.DER)
        chain = _ask(self._redirect(invitation), pb.EnrolRequest(signing_request=signed))
        credential = invitation.model_copy(update={"chain": chain, "key": key_to_pem(key)})
        self._save(_Record(credential=credential, invitation=invitation.chain))
        self._state.new_key.unlink()
        log.info("enrolled with the coordinator at %s", self.credential.address)

    def _new_key(self) -> SigningKey:
        """A key that is saved first: after a crash, a spent invitation works for it alone."""
        with suppress(FileNotFoundError, ValueError, UnsupportedAlgorithm):
            key = serialization.load_pem_private_key(self._state.new_key.read_bytes(), None)
            if isinstance(key, SigningKey):
                return key
        files.write_file(self._state.new_key, key_to_pem(key := new_key()).encode())
        return key

    def _save(self, record: _Record) -> None:
        files.write_record(self._state.identity, record)
        remember(self._state.identity)
        self._record = record

    def _redirect(self, credential: Credential) -> Credential:
        return credential.model_copy(update={"address": str(self._address or credential.address)})


def _ask(invitation: Credential, request: pb.EnrolRequest) -> str:
    diagnosis, permanent, failures = Diagnosis(), PermanentErrors("Enrolment"), 0
    while True:
        try:
            with open_channel(invitation) as channel:
                return FederationStub(channel).Enrol(request, timeout=60).chain.decode()
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.PERMISSION_DENIED:
                raise FedstrideError(f"Refused: {error.details()}. Ask for a new one.") from None
            cause = None if permanent.count(error) else diagnosis.after_failure(invitation)
        if cause and cause.is_credential:
            raise FedstrideError(f"Cannot enrol at {invitation.address}: {cause.text}.")
        time.sleep(pause_after(failures := failures + 1))


def read_invitation(path: Path | None) -> Credential | None:
    if path is None:
        return None
    if INVITATION_PREFIX in str(path) and len(str(path)) > 255:  # and must not be quoted back
        raise FedstrideError(
            "--invite takes a file, not the invitation itself, which other users could read in "
            "the process list. Save it to a file, or pass - and paste it."
        )
    if str(path) == "-":
        return Credential.from_invitation(_standard_input(INVITATION_BYTES))
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return Credential.from_invitation(file.read(INVITATION_BYTES))


@cache
def _standard_input(limit: int) -> str:
    return sys.stdin.readline(limit) if sys.stdin.isatty() else sys.stdin.read(limit)
