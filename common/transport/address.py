"""HOST:PORT, where HOST is a name, an IPv4 address, or an IPv6 address in brackets."""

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
