"""Connections to the coordinator, and whether and when to try a call again."""

import secrets

import grpc

from fedstride.common.errors import SharedError
from fedstride.common.transport.credentials import Credential
from fedstride.common.transport.grpc_io import keepalive_options
from fedstride.worker.rpc.relay import relay_for
from fedstride.worker.rpc.route import Route

DEFAULT_LEASE = 30.0
TRIES = 3  # in a row, of what fails for a reason other than the link

_VERSIONS = "Check that both hosts run the same version of fedstride."
# A broken link or the limit on calls gives some of these codes too, so the text must tell.
_PERMANENT = [
    (grpc.StatusCode.UNIMPLEMENTED, "", _VERSIONS),
    (grpc.StatusCode.INVALID_ARGUMENT, "", _VERSIONS),
    (grpc.StatusCode.INTERNAL, "serializing", _VERSIONS),
    (grpc.StatusCode.RESOURCE_EXHAUSTED, "larger than max", "A message may hold 4 MiB."),
    (grpc.StatusCode.UNKNOWN, "Unexpected ", "See the coordinator's log."),
    (grpc.StatusCode.UNKNOWN, "Exception iterating requests", "See this worker's log."),
]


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
        ("grpc.enable_http_proxy", 0),  # the relay does that
    ]
    tls = grpc.ssl_channel_credentials(
        credential.root.encode(), credential.key.encode(), credential.chain.encode()
    )
    route = Route.to(credential.address)
    target = route.endpoint if route.is_direct else relay_for(route).address
    return f"dns:///{target}", tls, options


def pause_after(failures: int) -> float:
    """Seconds, at most 2. The jitter leaves alone the generators that training is seeded by."""
    return min(0.05 * 2.0 ** min(failures, 6), 2.0) * secrets.SystemRandom().uniform(0.5, 1)


class PermanentErrors:
    """Counts the failures of one call that no retry can cure. A broken link is never one."""

    def __init__(self, call: str) -> None:
        self._call, self._in_a_row = call, 0

    def count(self, error: Exception) -> bool:
        """Whether `error` is one of them. Raises at the last of `TRIES` in a row."""
        if isinstance(error, grpc.RpcError):
            for code, text, advice in _PERMANENT:
                if error.code() == code and text in (error.details() or ""):
                    self._in_a_row += 1
                    if self._in_a_row < TRIES:
                        return True
                    raise SharedError(
                        f"{self._call} failed {TRIES} times with {code.name}: "
                        f"{error.details()!r:.300}. {advice}"
                    ) from None
        self._in_a_row = 0
        return False
