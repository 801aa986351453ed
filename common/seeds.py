"""Every random choice derives from the job's seed, the round and the site. Keys never do."""

import hashlib


def derive(seed: int, *purpose: int | str) -> int:
    """A 63-bit number that is the same on every host and Python version."""
    text = "/".join(map(str, (seed, *purpose)))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big") >> 1
