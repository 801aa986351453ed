"""Writes the models that a site ends a job with, into its state folder."""

from collections.abc import Callable, Mapping
from pathlib import Path

from fedstride.common.logs import log
from fedstride.common.storage import files
from fedstride.common.storage.blobs import Bytes
from fedstride.common.tensors.manifest import Manifest
from fedstride.common.tensors.safetensors_file import write_parts
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.storage.store import Lost
from fedstride.worker.training.hooks import Inputs


def write_results(
    folder: WorkerFolder,
    end: pb.End,
    manifest: Manifest,
    frozen: Mapping[str, Bytes],
    gather: Callable[[pb.Assignment], Inputs],
) -> pb.Assignment:
    """Write the final model and any baseline, and return the assignment that names the first."""

    def write(path: Path, assignment: pb.Assignment) -> bool:
        try:
            start, *_, state, _ = gather(assignment)
        except Lost:
            log.warning("the site's own model for %s is damaged or missing", path.name)
            return False
        write_parts(path, manifest, start, state.get("personal"), frozen, end.round)
        return True

    files.remove_folder(folder.saved)
    if not ("alone" in end.own and write(folder.alone, end.own["alone"])):
        folder.alone.unlink(missing_ok=True)
    choices = [end.own["finetuned"]] if "finetuned" in end.own else []
    return next(each for each in (*choices, end.result) if write(folder.model, each))
