"""One process's model, which trains for any site that it is asked to."""

import time
from collections import OrderedDict
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fedstride.common import allocator
from fedstride.common.loading import import_algorithm
from fedstride.common.privacy.accounting import Ledger
from fedstride.common.site import Site
from fedstride.common.storage.blobs import rechunk, save
from fedstride.common.storage.partial_file import SpareFiles
from fedstride.common.tensors.compression import Codec
from fedstride.common.tensors.deltas import Lengths
from fedstride.common.training.devices import use_device
from fedstride.common.training.loading import find_task
from fedstride.coordinator.aggregation.spool import Defect, SpoolWriter
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.filters import filters_for
from fedstride.worker.privacy.policy import SimulatedBudget
from fedstride.worker.training.hooks import Inputs
from fedstride.worker.training.task_session import TaskSession
from fedstride.worker.training.trainer import Trainer
from fedstride.worker.training.update import Work, make_update

SITES_IN_MEMORY = 1000  # the data of the others is loaded again when they are chosen


@dataclass(frozen=True)
class RunnerConfig:
    """All that a runner needs before it knows the run."""

    task: str
    algorithm: str
    folder: Path
    device: str
    threads: int


class SiteWork(NamedTuple):
    """One site's work in one round."""

    site: Site
    assignment: bytes
    inputs: Inputs
    frozen: Path
    spool: Path
    """Where its update goes."""
    store: Path
    """The folder for what it carries to its next round."""
    ledger: Ledger
    """What the site has spent of its privacy budget."""


class Answer(NamedTuple):
    first: bytes
    """The UploadPart that a worker would send first."""
    defect: str | None
    """What the coordinator's inspection found in its tensors."""
    move: Lengths | None
    seconds: float
    ledger: Ledger


class SiteRunner:
    def __init__(self, config: RunnerConfig, turn: int, run_info: bytes) -> None:
        allocator.reuse_freed_buffers()
        device = use_device(config.device, config.threads, turn)
        task_class = find_task(config.task, config.folder)
        import_algorithm(config.algorithm, config.folder)
        self._session = TaskSession(pb.RunInfo.FromString(run_info), task_class, device)
        self._pristine = vars(self._session.task)
        self._sites: OrderedDict[int, tuple[dict[str, Any], Trainer]] = OrderedDict()

    def run(self, work: SiteWork) -> Answer:
        session, began = self._session, time.monotonic()
        if not session.has_frozen:
            session.load_frozen(work.frozen)
        self._switch_to(work.site)
        assignment = pb.Assignment.FromString(work.assignment)
        budget = SimulatedBudget(assignment.round_id.run, work.ledger)
        local = Work(session, assignment, lambda: work.inputs, partial(save, work.store))
        with session.own_freezing():
            first, tensors = make_update(local, filters_for(session, budget))
        defect = move = None
        if tensors:
            codec = Codec.named(session.recipe.transport.compression, session.packing)
            writer = SpoolWriter(
                work.spool,
                session.packing,
                work.inputs.start,
                codec,
                SpareFiles(),
                local.sums,
                afresh=True,
            )
            for chunk in rechunk(tensors):
                writer.add(chunk)
            try:
                writer.close(*astuple(writer.incoming.hasher.blob()))
            except Defect as error:
                defect = str(error)
            move = None if session.fixed_point else writer.inspection.move
        seconds = time.monotonic() - began
        return Answer(first.SerializeToString(), defect, move, seconds, budget.ledger)

    def _switch_to(self, site: Site) -> None:
        """Give the task this site's own attributes, as it would have in a process of its own."""
        session = self._session
        if site.index in self._sites:
            self._sites.move_to_end(site.index)
            session.task.__dict__, session.trainer = self._sites[site.index]
            return
        if len(self._sites) == SITES_IN_MEMORY:
            self._sites.popitem(last=False)
        session.task.__dict__ = dict(self._pristine)
        session.take_site(site)
        self._sites[site.index] = vars(session.task), session.trainer
