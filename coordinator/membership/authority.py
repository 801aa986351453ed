"""The federation's certificate authority."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import cast

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from pydantic import BaseModel, Field

from fedstride.common.errors import FedstrideError
from fedstride.common.transport.credentials import SigningKey, key_to_pem, new_key

WORKER_LIFETIME = timedelta(days=90)
# Only the coordinator's clock judges anything, so a worker's may be as wrong as it likes.
_LONG_AGO = datetime(1969, 1, 1, tzinfo=UTC)
_NEVER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


class Authority(BaseModel):
    server_name: str
    chain: list[str]
    """PEM certificates, from the one that signs to the root."""
    key: str = Field(repr=False)

    @classmethod
    def new(cls) -> Authority:
        key, name = new_key(), _name(f"fedstride authority {secrets.token_hex(4)}")
        usage = x509.KeyUsage(
            digital_signature=False,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=True,
            crl_sign=False,
            encipher_only=False,
            decipher_only=False,
        )
        root = (
            _builder(name, name, key.public_key(), _NEVER)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(usage, critical=True)
            .sign(key, hashes.SHA256())
        )
        return cls._of([root], key)

    @classmethod
    def from_files(cls, chain_file: Path, key_file: Path) -> Authority:
        """Reads and checks an organisation's own authority."""
        try:
            chain = x509.load_pem_x509_certificates(chain_file.read_bytes())
            key = serialization.load_pem_private_key(key_file.read_bytes(), None)
        except ValueError, TypeError, UnsupportedAlgorithm:
            raise FedstrideError(
                f"{chain_file} must hold PEM certificates, and {key_file} a PEM key with no "
                "password."
            ) from None
        if not isinstance(key, SigningKey):
            raise FedstrideError(f"{key_file} must hold an RSA or ECDSA key, for gRPC's sake.")
        authority = cls._of(chain, key)
        if problem := _problem(chain, key) or _handshake_problem(authority):
            raise FedstrideError(f"{chain_file} cannot be the authority: {problem}.")
        return authority

    @classmethod
    def _of(cls, chain: list[x509.Certificate], key: SigningKey) -> Authority:
        return cls(
            server_name=f"{secrets.token_hex(8)}.fedstride.invalid",
            chain=[_pem(certificate) for certificate in chain],
            key=key_to_pem(key),
        )

    @property
    def root(self) -> str:
        return self.chain[-1]

    @property
    def expiry(self) -> datetime:
        chain = x509.load_pem_x509_certificates("".join(self.chain).encode())
        return min(certificate.not_valid_after_utc for certificate in chain)

    @cached_property
    def signer(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.chain[0].encode())

    def server_identity(self) -> tuple[str, str]:
        """A key and chain that live only as long as this process."""
        key = new_key()
        names = x509.SubjectAlternativeName([x509.DNSName(self.server_name)])
        builder = self._leaf("coordinator", key.public_key(), _NEVER)
        builder = builder.add_extension(names, critical=False)
        return key_to_pem(key), self._sign(builder, ExtendedKeyUsageOID.SERVER_AUTH)

    def certify_worker(self, subject: str, key: CertificatePublicKeyTypes) -> str:
        until = datetime.now(UTC) + WORKER_LIFETIME
        return self._sign(self._leaf(subject, key, until), ExtendedKeyUsageOID.CLIENT_AUTH)

    def certify_invitation(self, subject: str, key: CertificatePublicKeyTypes) -> str:
        """A certificate that never expires. The site list checks that, and can say so clearly."""
        return self._sign(self._leaf(subject, key, _NEVER), ExtendedKeyUsageOID.CLIENT_AUTH)

    def renewal_due(self, certificate: x509.Certificate) -> datetime:
        issuer = certificate.extensions.get_extension_for_class(x509.AuthorityKeyIdentifier)
        if issuer.value != self._key_identifier:
            return _LONG_AGO
        return certificate.not_valid_after_utc - WORKER_LIFETIME * 0.9

    @cached_property
    def _key(self) -> SigningKey:
        return cast(SigningKey, serialization.load_pem_private_key(self.key.encode(), None))

    @cached_property
    def _key_identifier(self) -> x509.AuthorityKeyIdentifier:
        for extension in self.signer.extensions:
            if isinstance(extension.value, x509.SubjectKeyIdentifier):
                return x509.AuthorityKeyIdentifier(extension.value.digest, None, None)
        return x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())

    def _leaf(
        self, subject: str, key: CertificatePublicKeyTypes, until: datetime
    ) -> x509.CertificateBuilder:
        return (
            _builder(_name(subject), self.signer.subject, key, until)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(self._key_identifier, critical=False)
        )

    def _sign(self, builder: x509.CertificateBuilder, usage: x509.ObjectIdentifier) -> str:
        builder = builder.add_extension(x509.ExtendedKeyUsage([usage]), critical=False)
        return "".join([_pem(builder.sign(self._key, hashes.SHA256())), *self.chain[:-1]])


def _problem(chain: list[x509.Certificate], key: SigningKey) -> str | None:
    if chain[0].public_key() != key.public_key():
        return "its first certificate does not belong to the key"
    for below, (certificate, issuer) in enumerate(zip(chain, [*chain[1:], chain[-1]], strict=True)):
        subject = certificate.subject.rfc4514_string()
        values = [extension.value for extension in certificate.extensions]
        basic = next((each for each in values if isinstance(each, x509.BasicConstraints)), None)
        if not (basic and basic.ca):
            return f"{subject} is not a CA certificate"
        if basic.path_length is not None and basic.path_length < below:
            return f"the path length of {subject} allows {basic.path_length} authorities under it"
        public = certificate.public_key()
        if isinstance(public, rsa.RSAPublicKey) and public.key_size < 2048:
            return f"{subject} has an RSA key of under 2048 bits"
        now = datetime.now(UTC)
        if not certificate.not_valid_before_utc <= now <= certificate.not_valid_after_utc:
            return f"{subject} has expired or is not valid yet, by this host's clock"
        try:
            certificate.verify_directly_issued_by(issuer)
        except ValueError, TypeError, InvalidSignature:
            return f"the issuer of {subject} must follow it in the file, up to the root"
    return None


def _handshake_problem(authority: Authority) -> str | None:
    """Tries certificates that it has issued on loopback, since gRPC is what will judge them."""
    import grpc  # which `invite` does without

    root, own = authority.root.encode(), new_key()
    key, chain = authority.server_identity()
    server = grpc.server(ThreadPoolExecutor(1))
    tls = grpc.ssl_server_credentials([(key.encode(), chain.encode())], root, True)
    port = server.add_secure_port("127.0.0.1:0", tls)
    certified = authority.certify_worker("worker 0", own.public_key())
    worker = grpc.ssl_channel_credentials(root, key_to_pem(own).encode(), certified.encode())
    options = [("grpc.default_authority", authority.server_name), ("grpc.enable_http_proxy", 0)]
    server.start()
    try:
        with grpc.secure_channel(f"127.0.0.1:{port}", worker, options) as channel:
            call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary("/none/None")
            call(b"", timeout=30)
    except grpc.RpcError as error:
        if error.code() != grpc.StatusCode.UNIMPLEMENTED:
            return (
                "no worker could connect. Its constraints must let it sign certificates for TLS "
                "servers under fedstride.invalid, and for TLS clients, whose subject is a common "
                f"name alone. A trial handshake gave: {error.details()}"
            )
    finally:
        server.stop(None).wait()
    return None


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _pem(certificate: x509.Certificate) -> str:
    return certificate.public_bytes(serialization.Encoding.PEM).decode()


def _builder(
    subject: x509.Name, issuer: x509.Name, key: CertificatePublicKeyTypes, until: datetime
) -> x509.CertificateBuilder:
    builder = x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key,
        serial_number=x509.random_serial_number(),
        not_valid_before=_LONG_AGO.replace(tzinfo=None),
        not_valid_after=until.replace(tzinfo=None),
    )
    return builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
