"""Every stated limit. docs/reference/job.md lists them for users."""

TENSORS = 50_000
TENSOR_NAME_LENGTH = 1024
MANIFEST_BYTES = 3 << 20  # with the job, it must fit gRPC's 4 MiB message
JOB_BYTES = 1 << 20
OPTIONS_BYTES = 256 << 10
OPTIONS_DEPTH = 16
PATTERNS = 1000
JOB_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"
SWEEP = 1000  # jobs
SNAPSHOT_FILES = 10_000
SNAPSHOT_BYTES = 2 << 30  # beside the weights and the code
COLUMNS = 5000
FINDINGS_BYTES, UNPACKED_FINDINGS_BYTES = 768 << 10, 32 << 20
FLOOR = 10  # rows or people in a cell of a description, unless the site's owner sets another
BUNDLE_BYTES = 16 << 20

SITES = 10_000
SITE_NAME_LENGTH = 64
MASKED_WORKERS = 1000
CROSS_SITES = 100
EXAMPLES = 10**10
METRICS = 1024
METRIC_NAME_LENGTH = 128
REASON_LENGTH = 1000
TRACEBACK_LENGTH = 20_000

CONNECTIONS = 3 * SITES  # a worker holds two
STREAMS_PER_CONNECTION = 8
CALL_BURST = 100
CALLS_PER_SECOND = 20
TRANSFERS = 32  # each way
SHARED_BYTES = 32 << 10  # of a transfer that may go with the heartbeats: 9 s at 28 kbit/s
UPLOAD_WINDOW = 2 << 20  # bytes in flight for each
TUNNEL_MESSAGE_BYTES = 256 << 10
CHUNK_SECONDS = 300  # so links down to 28 kbit/s
