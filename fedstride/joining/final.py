"""Remembers which global is the run's result, for a script that starts again after the end."""

from pydantic import BaseModel
from torch import nn

from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log
from fedstride.common.storage import files
from fedstride.common.storage.blobs import Blob, map_file
from fedstride.joining.session import RoundWork, ScriptSession
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.storage.store import GlobalStore


class _Record(BaseModel):
    welcome: str
    """The RunInfo, in hexadecimal, under the key that released state folders have."""
    model: Blob


def note(state: WorkerFolder, work: RoundWork) -> bool:
    """Record the result if the work brings it, as one with no round_id does. Says if it did."""
    if work.assignment.HasField("round_id"):
        state.final.unlink(missing_ok=True)
        return False
    run_info = work.session.run_info.SerializeToString().hex()
    record = _Record(welcome=run_info, model=Blob.from_proto(work.assignment.start))
    files.write_record(state.final, record)
    return True


def restore(state: WorkerFolder, model: nn.Module) -> None:
    """Load the recorded result, for a script whose coordinator is gone."""
    if not (state.final.exists() and _load(state, model)):
        raise FedstrideError(
            "The job is done, but this site does not hold its final model. Run the coordinator "
            "again, and then this script."
        )
    log.warning(
        "the coordinator is gone, so this is the final model as this site last heard of it; if the "
        "run has been extended since, run the coordinator again"
    )


def _load(state: WorkerFolder, model: nn.Module) -> bool:
    record, store = files.read_record(state.final, _Record), GlobalStore(state.globals)
    session = ScriptSession(pb.RunInfo.FromString(bytes.fromhex(record.welcome)), model)
    if not session.has_frozen and (frozen := store.find(session.frozen)):
        session.load_frozen(frozen)
    if not (session.has_frozen and (path := store.find(record.model))):
        return False
    session.weights.load(session.packing, map_file(path))
    return True
