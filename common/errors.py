"""Failures that users can act on."""

import errno
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

_ADVICE = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some space",
    errno.EFBIG: "Raise the limit on file size",
    errno.EROFS: "Make the folder writable",
    errno.EACCES: "Give this user access",
}


class FedstrideError(Exception):
    """Says what is wrong, where, and what to do. Shown without a traceback."""


class Halted(FedstrideError):
    """The run cannot go on as it is set up. Workers are told the reason alone."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(f"The run stopped: {reason.rstrip('.')}. {advice}".strip())
        self.reason, self._advice = reason, advice

    def __reduce__(self) -> tuple[type[Halted], tuple[str, str]]:
        return Halted, (self.reason, self._advice)


class SharedError(FedstrideError):
    """An error whose text a worker tells its coordinator. It quotes nothing of the site's own.

    Of every other error the coordinator learns only the type.
    """


class TaskError(SharedError):
    """The user's own code raised its `__cause__`, whose traceback is shown."""


class CodeFailure(FedstrideError):
    """What went wrong in the process that runs a job's code."""

    def __init__(self, text: str, trace: str = "") -> None:
        super().__init__(text)
        self.trace = trace


@contextmanager
def users_code() -> Iterator[None]:
    try:
        yield
    except FedstrideError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and getattr(sys, "frozen", False):
            raise SharedError(
                f"The task imports {error.name}, which this worker binary lacks. Put that module "
                "beside the task file, or build a binary that includes it."
            ) from None
        # Its text stays in the traceback, on this host: it may quote the site's data.
        raise TaskError(f"The task raised {type(error).__name__}.") from error


@contextmanager
def requiring_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f'In fedstride\'s folder, run: pip install ".[{extra}]"'
        if getattr(sys, "frozen", False):
            remedy = "Build a worker binary that includes it."
        raise SharedError(f"This needs {error.name}, which is not installed. {remedy}") from None


def traceback_of(error: BaseException) -> str:
    """The traceback to show with it, or nothing if its text explains it."""
    if isinstance(error, CodeFailure):
        return error.trace
    is_explained = isinstance(error, FedstrideError) or getattr(error, "filename", None)
    shown = error.__cause__ if isinstance(error, TaskError) else None if is_explained else error
    return "".join(traceback.format_exception(shown)) if shown else ""


def describe(error: BaseException) -> str:
    if isinstance(error, FedstrideError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        advice = _ADVICE.get(error.errno or 0)
        more = f" {advice} and run the same command again; nothing is lost." if advice else ""
        return f"{error.filename}: {error.strerror}.{more}"
    return f"{type(error).__name__}: {error}"
