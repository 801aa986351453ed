"""HTTP/2 pings: they keep a NAT's entry for an idle connection, and find a dead peer."""


def keepalive_options(lease: float, least_timeout: float = 3) -> list[tuple[str, int]]:
    interval = round(1000 * min(max(lease / 3, 1), 10))
    timeout = round(1000 * max(lease * 2 / 3, least_timeout))
    return [
        ("grpc.keepalive_time_ms", interval),
        ("grpc.keepalive_timeout_ms", timeout),
        ("grpc.http2.ping_timeout_ms", timeout),  # without it, the one above takes a minute
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
    ]
