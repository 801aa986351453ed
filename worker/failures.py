"""What the coordinator is told of a failure. An error's text may quote the site's data or paths."""

import os
import sysconfig
import traceback
from pathlib import Path

import fedstride
from fedstride.common import limits
from fedstride.common.errors import Halted, SharedError, TaskError
from fedstride.proto import federation_pb2 as pb

_OURS = [
    Path(fedstride.__file__).parent,
    Path(__file__).parents[1] / "common",
    Path(__file__).parent,
]
_LIBRARIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]


def report_of(error: BaseException, *, with_traceback: bool) -> pb.Heartbeat:
    """Its type and its place in the code, and its traceback only if the site's owner allows."""
    cause = error.__cause__ if isinstance(error, TaskError) and error.__cause__ else error
    reason = _shareable(error)
    if reason and (cause is not error or not isinstance(error, SharedError)):
        reason = _with_place(reason, cause)
    trace = "".join(traceback.format_exception(cause)) if reason and with_traceback else ""
    return pb.Heartbeat(
        leaving=_text(reason[: limits.REASON_LENGTH]),
        traceback=_text(trace[-limits.TRACEBACK_LENGTH :]),
    )


def _shareable(error: BaseException) -> str:
    if isinstance(error, Halted):
        return ""
    if isinstance(error, OSError) and isinstance(error.errno, int):
        return os.strerror(error.errno)
    return str(error) if isinstance(error, SharedError) else type(error).__name__


def _with_place(reason: str, error: BaseException) -> str:
    """Add the innermost place in the user's own code, or else in any library."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if not _is_in(x, _OURS)]
    frames = [each for each in frames if not each.filename.startswith("<")]
    if isinstance(error, SyntaxError) and error.filename:
        frames.append(traceback.FrameSummary(error.filename, error.lineno, "<module>"))
    if not (frames := [each for each in frames if not _is_in(each, _LIBRARIES)] or frames):
        return reason
    place = f"{Path(frames[-1].filename).name}, line {frames[-1].lineno}, in {frames[-1].name}"
    return f"{reason} ({place})"


def _is_in(frame: traceback.FrameSummary, folders: list[Path]) -> bool:
    return any(map(Path(frame.filename).is_relative_to, folders))


def _text(text: str) -> str:
    """Without the lone surrogates that a path may hold, and that protobuf refuses."""
    return text.encode(errors="replace").decode()
