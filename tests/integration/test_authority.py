"""An organisation's authority is refused at the start if it would bar every worker."""

from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID

from fedstride.common.errors import FedstrideError
from fedstride.common.storage import files
from fedstride.common.transport.credentials import key_to_pem, new_key
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.membership.authority import Authority

SERVER, CLIENT = ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH
NO_HANDSHAKE = "no worker could connect"


def write_chain(folder, *extensions, key=None, path_length=None, from_day=-1):
    """A root, and under it an intermediate that has the `extensions`."""
    root_key, key, chain = new_key(), key or new_key(), b""
    start = datetime.now(UTC) + timedelta(days=from_day)
    for name, own, length, more in (
        ("CN=FL", key, 0, extensions),
        ("CN=Root", root_key, path_length, ()),
    ):
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=Root"),
            subject_name=x509.Name.from_rfc4514_string(name),
            public_key=own.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=start.replace(tzinfo=None),
            not_valid_after=start.replace(tzinfo=None) + timedelta(days=30),
        )
        for extension in (x509.BasicConstraints(True, length), *more):
            builder = builder.add_extension(extension, critical=True)
        chain += builder.sign(root_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    (folder / "ca.pem").write_bytes(chain)
    (folder / "ca.key").write_text(key_to_pem(key))
    return folder / "ca.pem", folder / "ca.key"


def only(name):
    return x509.NameConstraints([name], None)


def usage(*, cert_sign):
    return x509.KeyUsage(True, False, False, False, False, cert_sign, True, False, False)


@pytest.mark.parametrize(
    "extension",
    [
        only(x509.DNSName("hospital.example")),
        only(x509.DirectoryName(x509.Name.from_rfc4514_string("O=Hospital"))),
        x509.NameConstraints(None, [x509.DNSName("invalid")]),
        x509.ExtendedKeyUsage([SERVER]),
        x509.ExtendedKeyUsage([CLIENT]),
        usage(cert_sign=False),
        x509.UnrecognizedExtension(x509.ObjectIdentifier("1.3.6.1.4.1.32473.1"), b"\x05\x00"),
    ],
    ids=["names", "subjects", "excluded", "servers", "clients", "no signing", "unknown"],
)
def test_a_constraint_that_bars_every_worker(tmp_path, extension):
    with pytest.raises(FedstrideError, match=NO_HANDSHAKE):
        Authority.from_files(*write_chain(tmp_path, extension))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"path_length": 0}, "path length of CN=Root allows 0"),
        ({"key": ec.generate_private_key(ec.SECP256K1())}, NO_HANDSHAKE),
        ({"key": rsa.generate_private_key(65537, 1024)}, "under 2048 bits"),
    ],
    ids=["path length", "curve", "weak"],
)
def test_a_chain_that_bars_every_worker_changes_nothing(fed, settings, cause):
    chain, key = write_chain(fed.folder, **settings)
    own = "--authority-cert", chain, "--authority-key", key
    coordinator = fed.job("Bowl", 1, 1).coordinator(*own).fails(cause)
    assert len(coordinator.stderr.splitlines()) == 1 and not fed.state.exists()


def test_constraints_that_leave_room_are_accepted(fed):
    chain, key = write_chain(
        fed.folder,
        only(x509.DNSName("fedstride.invalid")),
        x509.ExtendedKeyUsage([SERVER, CLIENT]),
        usage(cert_sign=True),
        path_length=1,
    )
    own = "--authority-cert", chain, "--authority-key", key
    fed.job("Bowl", 1, 1).coordinator(*own).says("listening")
    fed.worker("a").succeeds()


def test_an_authority_that_has_expired_in_its_folder(fed):
    chain, key = write_chain(fed.folder, from_day=-99)
    (state := CoordinatorFolder(fed.state)).create()
    expired = Authority(server_name="hub.invalid", chain=[chain.read_text()], key=key.read_text())
    files.write_record(state.authority, expired)
    fed.job("Bowl", 1, 1).coordinator().fails("expired on", "a new --authority-cert")
