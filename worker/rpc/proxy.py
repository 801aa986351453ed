"""Finds the site's HTTP proxy in the environment, and connects through it with CONNECT."""

import base64
import ipaddress
import re
import socket
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import getproxies, proxy_bypass

from fedstride.common.errors import FedstrideError
from fedstride.common.transport.address import Address


class Unreachable(FedstrideError):
    """Says which step of the way to the coordinator failed, and what to ask for."""


@dataclass(frozen=True)
class Proxy:
    address: Address
    variable: str
    """The environment variable that names it."""
    login: bytes | None = field(repr=False)

    @classmethod
    def parse(cls, url: str, variable: str) -> Proxy:
        with suppress(ValueError):  # whose text may quote the password
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            if parts.scheme == "http" and parts.hostname and "@" not in "".join(parts[2:]):
                login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
                address = Address(parts.hostname, parts.port or 80)
                return cls(address, variable, login if parts.username else None)
        raise FedstrideError(
            f"{variable} must be like http://proxy.example.org:3128 or "
            "http://USER:PASSWORD@proxy.example.org:3128, with any / ? # in the password "
            "percent-encoded. SOCKS and https:// proxies are not supported."
        )

    def connect(self, target: Address, timeout: float) -> socket.socket:
        """A connection to `target`, whose name the proxy resolves."""
        headers = {"Host": str(target), "User-Agent": "fedstride"}
        if self.login:
            headers["Proxy-Authorization"] = f"Basic {base64.b64encode(self.login).decode()}"
        with closing(HTTPConnection(*self.address, timeout=timeout)) as connection:
            connection.set_tunnel(*target, headers)
            try:
                connection.connect()
            except (OSError, UnicodeError, HTTPException) as error:
                cause = self._explain(error, connection, target)
                raise Unreachable(f"the proxy {self.address} {cause}") from None
            opened: socket.socket = connection.sock.dup()
        return opened

    def _explain(self, error: Exception, connection: HTTPConnection, target: Address) -> str:
        if refusal := re.match(r"Tunnel connection failed: (\d+)", str(error)):
            headers = connection.get_proxy_response_headers()
            challenges = headers.get_all("Proxy-Authenticate", []) if headers else []
            return self._explain_status(int(refusal[1]), " ".join(challenges).lower(), target)
        if connection.sock is None:
            cause = getattr(error, "strerror", None) or type(error).__name__
            return (
                f"cannot be reached ({cause}); correct {self.variable}, or add {target.host} to "
                "no_proxy if this host needs no proxy"
            )
        if isinstance(error, TimeoutError):
            return f"did not connect to {target} in time; ask IT to let it reach that address"
        return f"does not answer as an HTTP proxy; ask IT for the right {self.variable}"

    def _explain_status(self, status: int, challenges: str, target: Address) -> str:
        if status in (401, 407):  # some proxies answer a wrong password with 401
            if challenges and "basic" not in challenges:
                return (
                    f"wants a login other than Basic, such as NTLM or Kerberos ({status}); ask IT "
                    f"to let this host reach {target} with a Basic login, or with none"
                )
            problem = "refused the user name and password" if self.login else "wants a login"
            return (
                f"{problem} ({status}); ask IT for a proxy account, and set "
                f"{self.variable}=http://USER:PASSWORD@{self.address}"
            )
        if status >= 500:
            return (
                f"could not reach {target} ({status}); if the coordinator is up, ask IT to let the "
                "proxy resolve and reach that address"
            )
        other = ", or ask the coordinator's operator for an address on port 443"
        return (
            f"forbids connections to {target} ({status}); ask IT to allow CONNECT to that "
            f"address{other * (target.port != 443)}"
        )


def proxy_for(target: Address) -> Proxy | None:
    """The proxy that the environment names for this address. Loopback never has one."""
    urls = getproxies()
    exceptions = urls.get("no_grpc") or urls.get("no", "")
    if target.is_loopback or proxy_bypass(str(target)) or _is_listed(target.host, exceptions):
        return None
    if urls.get("all", "").startswith("socks"):  # which is meant for other programs
        del urls["all"]
    for scheme in ("grpc", "https", "all", "http"):
        if scheme in urls:
            return Proxy.parse(urls[scheme], f"{scheme}_proxy")
    return None


def _is_listed(host: str, exceptions: str) -> bool:
    """Matches the forms that the standard library omits, such as 10.0.0.0/8 and *.example.org."""
    for entry in exceptions.lower().replace(",", " ").split():
        if entry == "*" or f".{host.lower()}".endswith(f".{entry.lstrip('*.')}"):
            return True
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False):
                return True
    return False
