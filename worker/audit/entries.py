"""Describes jobs and uploads for the audit log. An upload's entry holds only what leaves."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf.message import Message

from fedstride.common.job.wire import from_table
from fedstride.common.storage.blobs import Blob
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.storage.outbox import Upload

_LEFT_OUT = {"round_id", "audit", "granted", "phase"}  # the entry has these already, or no need


def describe_job(run_info: pb.RunInfo, code: pb.Code | None, approval: str) -> dict[str, Any]:
    return {
        "run": run_info.run,
        "name": run_info.name,
        "site": run_info.site.name,
        "rounds": run_info.rounds,
        "task": _as_json(run_info.task) if run_info.HasField("task") else None,
        "code": None if code is None else _as_json(code),
        "approval": approval,
        "settings": _as_json(from_table(run_info.recipe)),
    }


def describe_upload(upload: Upload, tensors: Blob | None) -> dict[str, Any]:
    """The size is that of the first part and the `tensors`, and the digest is theirs if given."""
    first, update = upload.first.SerializeToString(), upload.first.update
    report = upload.first.ListFields()[0][1]
    return {
        "run": report.round_id.run,
        "round": report.round_id.round,
        "attempt": report.round_id.attempt,
        "kind": _kind(upload),
        "size": len(first) + (tensors.size if tensors else 0),
        "digest": (tensors or Blob.of([first])).digest,
        "masked": bool(upload.tensors) and upload.first.HasField("secure_sum_answer"),
        "compressed": bool(upload.tensors) and "residual" in update.state,
        "report": _as_json(report),
    }


def _kind(upload: Upload) -> str:
    first, update, answer = upload.first, upload.first.update, upload.first.secure_sum_answer
    if first.HasField("refusal") or answer.refusal:
        return "refusal"
    if first.HasField("secure_sum_answer"):
        phase = "restarted" if answer.restarted else pb.Phase.Name(answer.phase).lower()
        return f"secure sum: {phase}"
    if upload.tensors:
        return "own model" if "model" in update.state else "update"
    if update.HasField("keys"):
        return "secure sum: keys"
    if update.tally.words:
        return "tally"
    return "scores" if update.test else "report"


def _as_json(value: object) -> object:
    """Bytes give only their length, since some are shares of secrets."""
    if isinstance(value, (int, str)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, bytes):
        return {"size": len(value)}
    if isinstance(value, Message):
        fields = value.ListFields()
        return {field.name: _as_json(each) for field, each in fields if field.name not in _LEFT_OUT}
    if isinstance(value, Mapping):
        return {str(key): _as_json(value[key]) for key in sorted(value)}
    return [_as_json(each) for each in value] if isinstance(value, Sequence) else value
