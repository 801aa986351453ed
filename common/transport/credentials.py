"""Keys, and the credential with which a worker or an invitation reaches its coordinator."""

import base64
import hashlib
import zlib

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from pydantic import BaseModel, ConfigDict, Field

from fedstride.common.errors import FedstrideError

INVITATION_PREFIX = "fedstride1-"
INVITATION_BYTES = 64 << 10

SigningKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())  # gRPC's handshake fails with Ed25519


def key_to_pem(key: SigningKey) -> str:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode()


def fingerprint(key: CertificatePublicKeyTypes) -> str:
    form = serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    return hashlib.sha256(key.public_bytes(*form)).hexdigest()


class Credential(BaseModel):
    """Where the coordinator is, how to recognise it, and what to show it. Keys are PEM."""

    model_config = ConfigDict(frozen=True)

    address: str
    server_name: str
    """The name in the coordinator's certificate, whatever the address or proxy."""
    root: str
    chain: str
    key: str = Field(repr=False)

    def to_invitation(self) -> str:
        packed = zlib.compress(self.model_dump_json().encode())
        return INVITATION_PREFIX + base64.urlsafe_b64encode(packed).decode().rstrip("=")

    @classmethod
    def from_invitation(cls, text: str) -> Credential:
        line = "".join(text.split())  # mail programs wrap long lines
        try:
            packed = base64.urlsafe_b64decode(line.partition(INVITATION_PREFIX)[2] + "==")
            unpacker = zlib.decompressobj()
            credential = cls.model_validate_json(unpacker.decompress(packed, INVITATION_BYTES))
            if unpacker.eof:  # so its checksum held
                return credential
        except ValueError, zlib.error:
            pass
        raise FedstrideError(
            "The invitation is damaged or cut short. Copy the whole line that `fedstride invite` "
            f"printed; it starts with {INVITATION_PREFIX}."
        )
