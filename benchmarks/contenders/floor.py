"""The floor: bare grpcio streams with mutual TLS, and no arithmetic.

Each round the model's bytes go to every worker and back. With nothing added, the check is that
the last global equals the first. The time to round 1 includes making the certificates.
"""

import json
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from benchmarks.measurement import Measurement
from benchmarks.processes import Run, free_port
from benchmarks.work import Work


def measure(work: Work, folder: Path, *, durable: bool = False) -> Measurement:
    """With `durable`, each side also writes and fsyncs every global."""
    program = sys.executable, "-m", "benchmarks.programs.floor"
    arguments = work.to_argument(), free_port(), int(durable)
    names = [f"worker-{n}" for n in range(work.workers)]
    with Run(folder) as run:
        for name in "coordinator", "worker":
            _write_certificate(run.folder, name)
        coordinator = run.start("coordinator", *program, "coordinator", *arguments)
        workers = [run.start(name, *program, name, *arguments) for name in names]
        run.wait_until(coordinator.has_finished)
        round_ends = json.loads((run.folder / "round_ends.json").read_text())
        return Measurement.of_run(work, run.started, round_ends, coordinator, workers)


def _write_certificate(folder: Path, name: str) -> None:
    """Self-signed: each side takes the other's certificate as its root."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(minutes=1))
        .not_valid_after(now + timedelta(days=1))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (folder / f"{name}.crt").write_bytes(certificate.public_bytes(pem))
    (folder / f"{name}.key").write_bytes(
        key.private_bytes(pem, pkcs8, serialization.NoEncryption())
    )
