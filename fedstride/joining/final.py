"""Remembers which global is the run's result, for a script that starts again after the end."""

from pydantic import BaseModel
from torch import nn

from fedstride.common import files
from fedstride.common.blobs import Blob, map_file
from fedstride.common.errors import FedstrideError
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
    """Whether the errand brings the result, as only an assignment with no ticket does."""
    if errand.assignment.HasField("ticket"):
        state.final.unlink(missing_ok=True)
        return False
    welcome = errand.engagement.welcome.SerializeToString().hex()
    record = _Record(welcome=welcome, model=Blob.from_proto(errand.assignment.start))
    files.write_record(state.final, record)
    return True


def restore(state: WorkerState, model: nn.Module) -> None:
    """For a script whose coordinator is gone, and so cannot say whether the run went on."""
    if not (state.final.exists() and _load(state, model)):
        raise FedstrideError(
            "The job is done, but this site does not hold its final model. Run the coordinator "
            "again, and then this script."
        )
    log.warning(
        "the coordinator is gone, so this is the final model as this site last heard of it; if the "
        "run has been extended since, run the coordinator again"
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
