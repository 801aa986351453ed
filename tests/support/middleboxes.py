"""Debian's nginx and tinyproxy on loopback, as an ingress that ends TLS and a forward proxy."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from time import sleep

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from fedstride.common.transport.credentials import key_to_pem, new_key

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
TINYPROXY = shutil.which("tinyproxy")
HOST = "127.1"
"""A spelling of 127.0.0.1 that resolvers know and fedstride does not, so the proxy is used."""
USER, PASSWORD = "site", "s3cret-word"


@contextmanager
def nginx(folder, port, upstream, idle="60s"):
    """Ends TLS on `port`, and passes /fedstride on. Yields the certificate's file."""
    certificate = _write_certificate(folder)
    temporary = (
        f"{kind}_temp_path {folder};"
        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(f"""
        user root; daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; {" ".join(temporary)}
            server {{
                listen 127.0.0.1:{port} ssl;
                ssl_certificate {certificate};
                ssl_certificate_key {folder}/ingress.key;
                location / {{ return 404; }}
                location /moved {{ return 302 https://{HOST}/login; }}
                location /fedstride {{
                    proxy_pass http://127.0.0.1:{upstream};
                    proxy_http_version 1.1;
                    proxy_set_header Upgrade $http_upgrade;
                    proxy_set_header Connection upgrade;
                    proxy_buffering off;
                    proxy_buffer_size 64k;
                    proxy_buffers 4 64k;
                    proxy_read_timeout {idle};
                }}
            }}
        }}""")
    with _serving(folder, port, NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"):
        yield certificate


@contextmanager
def tinyproxy(folder, port, allowed):
    """Wants a login, and allows CONNECT to the `allowed` ports."""
    lines = [
        f"Port {port}",
        "Listen 127.0.0.1",
        f"BasicAuth {USER} {PASSWORD}",
        *(f"ConnectPort {each}" for each in allowed),
    ]
    (folder / "tinyproxy.conf").write_text("\n".join(lines) + "\n")
    with _serving(folder, port, TINYPROXY, "-d", "-c", "tinyproxy.conf"):
        yield f"http://{USER}:{PASSWORD}@127.0.0.1:{port}"


@contextmanager
def _serving(folder, port, *command):
    path = folder / f"server-{port}.log"
    with (
        path.open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            while not _listens(port):
                assert process.poll() is None, path.read_text()
                sleep(0.01)
            yield
        finally:
            process.kill()


def _listens(port):
    with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def _write_certificate(folder):
    key, now = new_key(), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, HOST)])
    names = x509.SubjectAlternativeName([x509.DNSName(HOST), x509.DNSName("localhost")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=1))
        .add_extension(names, critical=False)
        .sign(key, hashes.SHA256())
    )
    (folder / "ingress.key").write_text(key_to_pem(key))
    (folder / "ingress.pem").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    return folder / "ingress.pem"
