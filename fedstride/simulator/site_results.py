"""Gives each simulated site the models that its worker would end with, in workers/NAME."""

import os
import shutil

from fedstride.common.storage import files
from fedstride.common.storage.blobs import Blob, map_file
from fedstride.coordinator.run.executor import Executor
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.results import write_results
from fedstride.worker.storage.store import Find, find_inputs
from fedstride.worker.training.hooks import Inputs


def write_site_results(executor: Executor, find: Find) -> None:
    """A site whose model is the published one gets hard links, so thousands take no space."""
    store, scheduler = executor.store, executor.run.scheduler
    manifest, published = scheduler.assignments.manifest, store.folder
    frozen = manifest.frozen.cut(map_file(store.path(executor.run.state.model.frozen)))

    findings = scheduler.assignments.run_info("", 0).findings

    def gather(assignment: pb.Assignment) -> Inputs:
        start = store.path(Blob.from_proto(assignment.start))
        return find_inputs(assignment, start, store.path, find)

    files.remove_folder(sites := published.path / "workers")
    files.make_folder(sites)
    for name, index in scheduler.roster.members.items():
        folder, end = WorkerFolder(sites / f"site-{index}"), scheduler.directive(name).end
        folder.path.mkdir(mode=0o700)
        if end.own or manifest.personal.tensors:
            final = gather(write_results(folder, end, manifest, frozen, gather, findings)[0])
            if executor.saves:
                executor.code.save(final.start, final.state.get("personal"), folder.saved)
            continue
        folder.model.hardlink_to(published.model)
        if published.saved.exists():
            shutil.copytree(published.saved, folder.saved, copy_function=os.link)
