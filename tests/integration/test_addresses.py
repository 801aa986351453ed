"""Reaching the coordinator, by any kind of address and under an organisation's own authority."""

import socket
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from fedstride.common.errors import FedstrideError
from fedstride.common.transport.address import Address
from fedstride.common.transport.credentials import Credential, key_to_pem, new_key
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.membership.authority import Authority
from fedstride.coordinator.membership.invitations import open_authority
from fedstride.worker.rpc.diagnosis import diagnose
from tests.support.federation import free_port


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "localhost:0", "[::1]:0"])
def test_three_commands(fed, listen):
    host = Address.parse(listen).host
    try:
        socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0]).close()
    except OSError:
        pytest.skip(f"this host has no {host}")
    fed.job("Bowl", 1, 1)
    coordinator = fed.command("coordinator", "job.toml", "--state", "state", "--listen", listen)
    (fed.folder / "a.invite").write_text(fed.admin("invite", "a").succeeds().stdout)
    fed.worker("a").succeeds()
    coordinator.succeeds()


@pytest.mark.parametrize("text", ["host", "host:", ":80", "::1:80", "host:65536", "unix:/x:1"])
def test_a_bad_address(text):
    with pytest.raises(FedstrideError, match="is not HOST:PORT"):
        Address.parse(text)


def test_a_failed_connection_names_its_cause(fed):
    credential = Credential.from_invitation(fed.invite("a"))
    assert f"nothing listens on port {fed.port}" in diagnose(credential).text
    with socket.create_server(("127.0.0.1", fed.port)):
        assert "the port is open, but no coordinator answers" in diagnose(credential).text
    nameless = credential.model_copy(update={"address": "no..such:1"})  # refused with no lookup
    assert "the name no..such does not resolve" in diagnose(nameless).text


def test_the_health_check(fed):
    address = f"127.0.0.1:{free_port()}"
    fed.command("health", address).fails("No answer")
    fed.job("Bowl", 1, 1).coordinator("--health", address).says("listening")
    fed.command("health", address).succeeds()


def certify(name, key, issuer=None, issuer_key=None, *, ca=True, from_day=-1):
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    start = datetime.now(UTC) + timedelta(days=from_day)
    return (
        x509.CertificateBuilder(subject_name=subject, public_key=key.public_key())
        .issuer_name(issuer.subject if issuer else subject)
        .serial_number(x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(start + timedelta(days=30))
        .add_extension(x509.BasicConstraints(ca, None), critical=True)
        .sign(issuer_key or key, hashes.SHA256())
    )


def pem(certificate):
    return certificate.public_bytes(serialization.Encoding.PEM).decode()


def own_authority(folder, key, *chain):
    (folder / "ca.pem").write_text("".join(map(pem, chain)))
    (folder / "ca.key").write_text(key_to_pem(key))
    return "--authority-cert", "ca.pem", "--authority-key", "ca.key"


def test_an_organisations_own_authority_and_its_rotation(fed):
    root_key = rsa.generate_private_key(65537, 2048)
    root = certify("Hospital root", root_key)
    for rounds in (1, 2):
        key = new_key()
        own = own_authority(fed.folder, key, certify(f"FL {rounds}", key, root, root_key), root)
        coordinator = fed.job("Bowl", rounds, 1).coordinator(*own)
        coordinator.says("listening")
        worker = fed.worker("a").succeeds()
        coordinator.succeeds()
    assert "certificate renewed" in worker.stderr
    assert Credential.from_invitation(fed.invite("b")).root == pem(root)
    other = own_authority(fed.folder, key, certify("Other root", key))
    fed.coordinator(*other).fails("already has an authority with another root")


def test_an_unfit_authority_is_refused_with_the_cause(tmp_path):
    key, root_key = new_key(), new_key()
    for certificate, cause in [
        (certify("a", root_key), "does not belong to the key"),
        (certify("a", key, ca=False), "is not a CA certificate"),
        (certify("a", key, from_day=-99), "has expired"),
        (certify("a", key, certify("root", root_key), root_key), "up to the root"),
    ]:
        own_authority(tmp_path, key, certificate)
        with pytest.raises(FedstrideError, match=cause):
            Authority.from_files(tmp_path / "ca.pem", tmp_path / "ca.key")


def test_a_worker_whose_clock_is_behind_its_authority_is_told(fed):
    key = new_key()
    future = pem(certify("Next week's root", key, from_day=7))
    authority = Authority(server_name="hub.invalid", chain=[future], key=key_to_pem(key))
    open_authority(CoordinatorFolder(fed.state), authority)
    fed.job("Bowl", 1, 1).coordinator().says("listening")
    fed.worker("a").says("by this host's clock")
