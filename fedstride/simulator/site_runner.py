"""One process's model, which trains for any site that it is asked to."""

import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch.nn import Parameter

from fedstride.common.privacy.accounting import Ledger
from fedstride.common.site import Site
from fedstride.common.storage.blobs import rechunk, save
from fedstride.common.storage.partial_file import SpareFiles
from fedstride.common.tensors.compression import Codec
from fedstride.common.tensors.deltas import Lengths
from fedstride.coordinator.aggregation.spool import Defect, SpoolWriter
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.filters import filters_for
from fedstride.worker.privacy.policy import SimulatedBudget
from fedstride.worker.training.hooks import Inputs
from fedstride.worker.training.session import Work, make_update
from fedstride.worker.training.task_session import Host, TaskSession
from fedstride.worker.training.trainer import Trainer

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


class Answer(NamedTuple):
    first: bytes
    """The UploadPart that a worker would send first."""
    defect: str | None
    """What the coordinator's inspection found in its tensors."""
    move: Lengths | None
    seconds: float
    ledger: Ledger


class _SiteState(NamedTuple):
    """What a site would keep in a process of its own."""

    task_attributes: dict[str, Any]
    requires_grad: list[tuple[Parameter, bool]]
    trainer: Trainer | None


class SiteRunner:
    def __init__(self, host: Host, run_info: bytes) -> None:
        session = self._session = TaskSession(pb.RunInfo.FromString(run_info), *host.prepare())
        self._new_site = _SiteState(vars(session.task), _requires_grad(session), None)
        self._sites: OrderedDict[int, _SiteState] = OrderedDict()

    def run(self, work: SiteWork) -> Answer:
        session, began = self._session, time.monotonic()
        if not session.has_frozen:
            session.load_frozen(work.frozen)
        assignment = pb.Assignment.FromString(work.assignment)
        budget = SimulatedBudget(assignment.round_id.run, work.ledger)
        local = Work(session, assignment, lambda: work.inputs, partial(save, work.store))
        with self._switched_to(work.site):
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

    @contextmanager
    def _switched_to(self, site: Site) -> Iterator[None]:
        """Give the shared task and model this site's own attributes and frozen parameters."""
        session, own = self._session, self._sites.pop(site.index, self._new_site)
        if len(self._sites) == SITES_IN_MEMORY:
            self._sites.popitem(last=False)
        session.task.__dict__ = own.task_attributes if own.trainer else dict(own.task_attributes)
        for parameter, flag in own.requires_grad:
            parameter.requires_grad = flag
        if own.trainer:
            session.trainer = own.trainer
        else:
            session.take_site(site)
        yield
        attributes = vars(session.task)
        self._sites[site.index] = _SiteState(attributes, _requires_grad(session), session.trainer)


def _requires_grad(session: TaskSession) -> list[tuple[Parameter, bool]]:
    return [(each, each.requires_grad) for each in session.weights.model.parameters()]
