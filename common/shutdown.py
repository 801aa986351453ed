"""SIGTERM and Ctrl-C. State is safe at every instant, so stopping is little more than exiting."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait

from fedstride.common.logs import log

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_unblock = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, _SIGNALS)
_END_SECONDS = 2.5  # for children to end before they are killed
_callbacks: list[Callable[[], object]] = []
stopping = threading.Event()


def on_signal(callback: Callable[[], object]) -> None:
    """Adds a callback for when a signal stops us. It runs on another thread, and must be quick."""
    _callbacks.append(callback)


def exit_on_signals(*, with_parent: bool = False) -> None:
    """Exits from a thread, since Python's own handlers wait for a tensor operation to end."""
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)
    # Held back across a fork, or a signal to the child could reach its parent's pipe.
    os.register_at_fork(
        before=partial(signal.pthread_sigmask, signal.SIG_BLOCK, _SIGNALS),
        after_in_parent=_unblock,
        after_in_child=_reset,
    )
    parent = multiprocessing.parent_process() if with_parent else None
    watched = [signals, parent.sentinel] if parent else [signals]
    threading.Thread(target=_await_signal, args=(watched,), daemon=True).start()


def end_children() -> None:
    children = multiprocessing.active_children()
    for child in children:
        child.terminate()
    give_up = time.monotonic() + _END_SECONDS
    for child in children:
        child.join(max(0, give_up - time.monotonic()))
        child.kill()
        child.join()


def describe_exit(status: int | None) -> str:
    """Completes "the process ..." for a child's exit code."""
    if status is None or status >= 0:
        return f"exited with status {status}"
    cause = ", as when memory runs out" if status == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-status).name}{cause}"


def _reset() -> None:
    _callbacks.clear()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends us
    _unblock()


def _await_signal(watched: list[int]) -> None:
    number = 0
    while number not in _SIGNALS:
        number = os.read(watched[0], 1)[0] if watched[0] in wait(watched) else signal.SIGTERM
    stopping.set()
    try:
        for callback in _callbacks:
            callback()
        end_children()
        log.info("stopped; the same command goes on from here")
        with suppress(OSError):
            sys.stdout.flush()
    finally:
        os._exit(128 + number)
