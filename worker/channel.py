"""Connections to the coordinator, and how long to wait between tries."""

import secrets

import grpc

from fedstride.common.address import Address
from fedstride.common.credentials import Credential
from fedstride.common.keepalive import keepalive_options

DEFAULT_LEASE = 30.0


def open_channel(credential: Credential, lease: float = DEFAULT_LEASE) -> grpc.Channel:
    """A connection of its own. Callers retry with a new one, so gRPC's back-off never applies."""
    return grpc.secure_channel(*channel_arguments(credential, lease))


def channel_arguments(
    credential: Credential, lease: float
) -> tuple[str, grpc.ChannelCredentials, list[tuple[str, int | str]]]:
    options: list[tuple[str, int | str]] = [
        *keepalive_options(lease),
        ("grpc.default_authority", credential.server_name),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_retries", 0),  # which would buffer what it sends
        ("grpc.enable_http_proxy", int(not Address.parse(credential.address).is_loopback)),
    ]
    tls = grpc.ssl_channel_credentials(
        credential.root.encode(), credential.key.encode(), credential.chain.encode()
    )
    return f"dns:///{credential.address}", tls, options


def pause_after(failures: int) -> float:
    """Seconds, at most 2. The jitter leaves alone the generators that training is seeded by."""
    return min(0.05 * 2.0 ** min(failures, 6), 2.0) * secrets.SystemRandom().uniform(0.5, 1)
