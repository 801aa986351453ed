"""One process's model, which plays any site that it is asked to."""

import time
from collections import OrderedDict
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fedstride.common import allocator
from fedstride.common.accounting import Mechanism
from fedstride.common.arrival import Spares
from fedstride.common.blobs import rechunk, save
from fedstride.common.devices import use_device
from fedstride.common.loading import find_task, import_algorithm
from fedstride.common.moves import Lengths
from fedstride.common.site import Site
from fedstride.coordinator.spool import Defect, Intake
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.steering import Inputs
from fedstride.worker.task_engagement import TaskEngagement
from fedstride.worker.training import Trainer

SITES_IN_MEMORY = 1000  # the data of the others is loaded again when they are chosen


@dataclass(frozen=True)
class Cast:
    """All that a player needs before it knows the run."""

    task: str
    algorithm: str
    folder: Path
    device: str
    threads: int


class Part(NamedTuple):
    """One site's work in one round."""

    site: Site
    assignment: bytes
    inputs: Inputs
    frozen: Path
    spool: Path
    """Where its update goes."""
    store: Path
    """The folder for what it carries to its next round."""


class Answer(NamedTuple):
    update: bytes
    defect: str | None
    """What the coordinator's inspection found in its tensors."""
    move: Lengths | None
    seconds: float
    cost: tuple[Mechanism, int] | None


class Player:
    def __init__(self, cast: Cast, turn: int, welcome: bytes) -> None:
        allocator.reuse_freed_buffers()
        device = use_device(cast.device, cast.threads, turn)
        task_class = find_task(cast.task, cast.folder)
        import_algorithm(cast.algorithm, cast.folder)
        self._engagement = TaskEngagement(pb.Welcome.FromString(welcome), task_class, device)
        self._pristine = vars(self._engagement.task)
        self._sites: OrderedDict[int, tuple[dict[str, Any], Trainer]] = OrderedDict()

    def play(self, part: Part) -> Answer:
        engagement, began = self._engagement, time.monotonic()
        if not engagement.has_frozen:
            engagement.load_frozen(part.frozen)
        self._become(part.site)
        assignment = pb.Assignment.FromString(part.assignment)
        parcel = engagement.work(assignment, part.inputs, partial(save, part.store), lambda: None)
        defect = move = None
        if parcel.tensors:
            start, codec = part.inputs.start, engagement.codec
            intake = Intake(part.spool, engagement.packing, start, codec, Spares(), afresh=True)
            for chunk in rechunk(parcel.tensors):
                intake.add(chunk)
            try:
                intake.close(*astuple(intake.arrival.tally.blob()))
            except Defect as error:
                defect = str(error)
            move = None if engagement.fixed_point else intake.inspection.move
        return Answer(
            parcel.update.SerializeToString(),
            defect,
            move,
            time.monotonic() - began,
            engagement.cost,
        )

    def _become(self, site: Site) -> None:
        """Each site has its own attributes of the task, as it would in a process of its own."""
        engagement = self._engagement
        if site.index in self._sites:
            self._sites.move_to_end(site.index)
            engagement.task.__dict__, engagement.trainer = self._sites[site.index]
            return
        if len(self._sites) == SITES_IN_MEMORY:
            self._sites.popitem(last=False)
        engagement.task.__dict__ = dict(self._pristine)
        engagement.take_site(site)
        self._sites[site.index] = vars(engagement.task), engagement.trainer
