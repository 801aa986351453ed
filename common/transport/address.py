"""HOST:PORT and WebSocket URLs. HOST is a name, an IPv4 address, or an IPv6 one in brackets."""

import ipaddress
import re
from typing import NamedTuple

from fedstride.common.errors import FedstrideError


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Address:
        match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+)):(\d{1,5})", text.strip(), re.ASCII)
        if not match or int(match[3]) > 65535:
            raise FedstrideError(
                f"{text!r} is not HOST:PORT. Write it like hub.example.org:7600, 0.0.0.0:7600 "
                "or [::]:7600."
            )
        return cls(match[1] or match[2], int(match[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"


class WebSocketAddress(NamedTuple):
    """Where a coordinator's tunnel is reached, usually at an ingress in front of it."""

    server: Address
    path: str
    is_secure: bool

    @classmethod
    def parse(cls, text: str) -> WebSocketAddress:
        pattern = r"ws(s?)://(\[[\w:.%]+\]|[\w.-]+)(?::(\d{1,5}))?(/[\w.~%/?=&+:,-]*)?"
        match = re.fullmatch(pattern, text.strip(), re.ASCII | re.IGNORECASE)
        if not match or int(match[3] or 0) > 65535:
            raise FedstrideError(  # without the text, which may hold a password
                "A coordinator's URL must be like wss://hub.example.org/fedstride or "
                "ws://hub.example.org:8080, with no user name or password."
            )
        port = match[3] or (443 if match[1] else 80)
        return cls(Address.parse(f"{match[2]}:{port}"), match[4] or "/", bool(match[1]))

    def __str__(self) -> str:
        scheme, usual = ("wss", ":443") if self.is_secure else ("ws", ":80")
        return f"{scheme}://{str(self.server).removesuffix(usual)}{self.path}"


type Endpoint = Address | WebSocketAddress
"""Where workers reach their coordinator."""


def parse_endpoint(text: str) -> Endpoint:
    return WebSocketAddress.parse(text) if "://" in text else Address.parse(text)


def server_of(endpoint: Endpoint) -> Address:
    """The host and port that a worker, or its proxy, connects to."""
    return endpoint.server if isinstance(endpoint, WebSocketAddress) else endpoint
