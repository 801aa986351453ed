"""Fits glibc's allocator to a stream of 1 MiB buffers that pass between threads."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from malloc.h


def reuse_freed_buffers() -> None:
    """Keeps freed buffers in the process, or each chunk's would be paged in anew."""
    _set(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc would raise them to by itself
    _set(_M_TRIM_THRESHOLD, 64 << 20)


def share_heaps() -> None:
    """Makes threads share two heaps, or each would keep its own, as large as it ever was."""
    _set(_M_ARENA_MAX, 2)


def _set(parameter: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(parameter, value)
