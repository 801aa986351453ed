"""Writes the models that a site ends a job with, into its state folder."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from fedstride.common import limits
from fedstride.common.analysis.questions import Findings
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
    findings: bytes,
) -> tuple[pb.Assignment, bool]:
    """Write the final model and any baseline. Returns the first's name, and if none was lost."""
    lost = []

    def write(path: Path, assignment: pb.Assignment) -> bool:
        try:
            start, *_, state, _ = gather(assignment)
        except Lost:
            log.warning("the site's own model for %s is damaged or missing", path.name)
            lost.append(path)
            return False
        own = assignment.personal.digest
        if own and not state["personal"].name.endswith(own):  # it has only the initial ones
            lost.append(path)
        notes = Findings.metadata(findings)
        write_parts(path, manifest, start, state.get("personal"), frozen, end.round, notes)
        return True

    files.remove_folder(folder.saved)
    if not ("alone" in end.own and write(folder.alone, end.own["alone"])):
        folder.alone.unlink(missing_ok=True)
    choices = [end.own["finetuned"]] if "finetuned" in end.own else []
    return next(each for each in (*choices, end.result) if write(folder.model, each)), not lost


def keep_results(folder: WorkerFolder, run_info: pb.RunInfo, *, may_replace: bool) -> Path | None:
    """Link the job's models into a folder of its own, since nobody else holds these."""
    parts = (each for each in (run_info.name, run_info.run) if re.fullmatch(limits.JOB_NAME, each))
    kept = files.make_folder(folder.kept_results) / ("-".join(parts) or "job")
    if kept.exists() and not may_replace:
        return None
    files.remove_folder(kept)
    files.make_folder(kept)
    for path in filter(Path.exists, (folder.model, folder.alone)):
        (kept / path.name).hardlink_to(path)
    files.sync(kept)
    return kept
