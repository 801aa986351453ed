"""One process's model, which trains for any site that it is asked to."""

import time
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fedstride.common.privacy.accounting import Ledger
from fedstride.common.site import Site
from fedstride.common.storage.blobs import rechunk, save
from fedstride.common.storage.partial_file import SpareFiles
from fedstride.common.tensors.compression import Codec
from fedstride.common.tensors.deltas import Lengths
from fedstride.coordinator.aggregation.spool import Defect, SpoolWriter
from fedstride.proto import federation_pb2 as pb
from fedstride.simulator.site_state import SiteStates
from fedstride.worker.filters import filters_for
from fedstride.worker.privacy.policy import SimulatedBudget
from fedstride.worker.training.hooks import Inputs
from fedstride.worker.training.session import Work, make_update
from fedstride.worker.training.task_session import Host, TaskSession

SITES_IN_MEMORY = 1000  # the data of the others is loaded again when they are chosen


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
    step_seconds: float = 0
    """What a step takes on the simulation's clock, if it has one."""
    kept: str = ""
    """The `kept` of its last answer."""


class Answer(NamedTuple):
    first: bytes
    """The UploadPart that a worker would send first."""
    defect: str | None
    """What the coordinator's inspection found in its tensors."""
    move: Lengths | None
    seconds: float
    ledger: Ledger
    kept: str
    """An attribute in which this runner now holds state of the site, if there is one."""


class SiteRunner:
    def __init__(self, host: Host, run_info: bytes) -> None:
        session = self._session = TaskSession(pb.RunInfo.FromString(run_info), *host.prepare())
        self._sites = SiteStates(session, SITES_IN_MEMORY)

    def run(self, work: SiteWork) -> Answer:
        session, began = self._session, time.monotonic()
        if not session.has_frozen:
            session.load_frozen(work.frozen)
        assignment = pb.Assignment.FromString(work.assignment)
        budget = SimulatedBudget(assignment.round_id.run, work.ledger)
        local = Work(session, assignment, lambda: work.inputs, partial(save, work.store))
        with self._sites.switched_to(work.site, assignment.train, work.kept):
            session.trainer.step_seconds = work.step_seconds
            first, tensors = make_update(local, filters_for(session, budget))
        defect = move = None
        if tensors:
            compression = session.recipe.transport.compression if assignment.train else "none"
            codec = Codec.named(compression, session.packing)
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
        kept = self._sites.kept.get(work.site.index, "")
        return Answer(first.SerializeToString(), defect, move, seconds, budget.ledger, kept)

    def verify(self) -> None:
        """Refuse if sites have shared a large value that changed."""
        self._sites.verify()
