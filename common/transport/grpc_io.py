"""gRPC's keepalive pings, and chunk messages with no needless copies.

Through protobuf's classes a chunk is copied five times on its way. On the wire it is only a
tag, a length and the bytes, so those are written and read here; the result is the same message.
"""

from collections.abc import Callable, Sequence

from fedstride.common.storage.blobs import Bytes
from fedstride.proto import federation_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["Federation"].full_name
SITE_NAME_KEY = "site-name-bin"  # in the trailing metadata of an identity check
_CHUNK_TAG = 1 << 3 | 2  # field 1, length-delimited, in both kinds of part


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


def frame(pieces: Sequence[Bytes]) -> bytes:
    """The serialised part whose chunk is these pieces, end to end."""
    return b"".join([_header(sum(map(len, pieces))), *pieces])


def reader[Part: (pb.DownloadPart, pb.UploadPart)](
    kind: type[Part],
) -> Callable[[bytes], memoryview | Part]:
    """Gives a part's chunk, or else the part."""

    def read(data: bytes) -> memoryview | Part:
        for start in (4, 3, 2):
            if len(data) >= start and data[:start] == _header(len(data) - start):
                return memoryview(data)[start:]
        part = kind.FromString(data)
        return memoryview(part.chunk) if part.HasField("chunk") else part

    return read


def _header(length: int) -> bytes:
    header = [_CHUNK_TAG]
    while length > 127:
        header.append(length & 127 | 128)
        length >>= 7
    return bytes([*header, length])
