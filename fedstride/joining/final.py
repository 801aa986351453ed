"""Remembers which global is the run's result, for a script that starts again after the end."""

from pydantic import BaseModel
from torch import nn

from fedstride.common import files
from fedstride.common.blobs import Blob, map_file
from fedstride.common.logs import log
from fedstride.joining.engagement import Errand, ScriptEngagement
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.layout import WorkerState
from fedstride.worker.store import GlobalStore


class _Record(BaseModel):
    welcome: str
    """In hexadecimal."""
    model: Blob


def note(state: WorkerState, errand: Errand) -> bool:
    """Whether the errand's global is the result, as that of an assignment not to train is."""
    if errand.assignment.train:
        state.final.unlink(missing_ok=True)
        return False
    welcome = errand.engagement.welcome.SerializeToString().hex()
    record = _Record(welcome=welcome, model=Blob.from_proto(errand.assignment.start))
    files.write_record(state.final, record)
    return True


def restore(state: WorkerState, model: nn.Module) -> None:
    if not (state.final.exists() and _load(state, model)):
        log.warning(
            "the job is done, but this site was not sent its final model, so the script's model "
            "is not that one. The coordinator has it, in model.safetensors."
        )


def _load(state: WorkerState, model: nn.Module) -> bool:
    record, store = files.read_record(state.final, _Record), GlobalStore(state.globals)
    engagement = ScriptEngagement(pb.Welcome.FromString(bytes.fromhex(record.welcome)), model)
    if not engagement.has_frozen and (frozen := store.find(engagement.frozen)):
        engagement.load_frozen(frozen)
    if not (engagement.has_frozen and (path := store.find(record.model))):
        return False
    engagement.weights.load(engagement.packing, map_file(path))
    return True
