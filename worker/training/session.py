"""A model that is made ready for one run. It makes each update by training, inside filters."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pathlib import Path

from pydantic import ValidationError

from fedstride.common.errors import SharedError, users_code
from fedstride.common.job.schema import Recipe
from fedstride.common.job.wire import from_table
from fedstride.common.logs import log
from fedstride.common.privacy.accounting import Mechanism
from fedstride.common.privacy.fixed_point import FixedPoint
from fedstride.common.storage.blobs import Blob, Bytes, map_file
from fedstride.common.tensors.deltas import lengths
from fedstride.common.tensors.sums import Sums
from fedstride.common.training.weights import Weights
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.algorithms import imported_algorithm
from fedstride.worker.rpc.directives import Withdrawn
from fedstride.worker.storage.outbox import Payload, Upload
from fedstride.worker.storage.store import Lost
from fedstride.worker.training.hooks import AlgorithmHooks, Check, Inputs, sums_of
from fedstride.worker.training.own_training import Alone, train_own
from fedstride.worker.training.personal import pack_personal, personal_defect


class LocalTrainer(ABC):
    cost: tuple[Mechanism, int] | None = None
    """What each update spends of the site's own privacy budget."""

    @abstractmethod
    def work(
        self, assignment: pb.Assignment, inputs: Inputs, hooks: AlgorithmHooks, check: Check
    ) -> pb.Update: ...


class Session:
    """Trains one run's model. A subclass supplies the `trainer`: a task's, or a user's own loop."""

    trainer: LocalTrainer
    seeds_training = False
    """Whether the job's seed decides the shuffling and the dropout."""

    def __init__(self, run_info: pb.RunInfo, weights: Weights) -> None:
        self.run_info, self.weights = run_info, weights
        self.digest = Blob.of([run_info.SerializeToString()]).digest
        self.frozen = Blob.from_proto(run_info.frozen)
        self.recipe = read_recipe(run_info)
        self.packing = weights.manifest.moving
        self.fixed_point = FixedPoint.of(self.recipe.privacy, self.packing)
        self.has_frozen = self._holds_frozen()
        self._has_trained = False
        algorithm = imported_algorithm(self.recipe.algorithm)
        self.hooks = AlgorithmHooks(self.weights, algorithm, self.recipe.local.lr)

    @cached_property
    def _own_hooks(self) -> AlgorithmHooks:
        return AlgorithmHooks(self.weights, Alone, self.recipe.local.lr)

    def hooks_for(self, assignment: pb.Assignment) -> AlgorithmHooks:
        return self._own_hooks if assignment.HasField("own") else self.hooks

    def load_frozen(self, path: Path) -> None:
        self.weights.load(self.weights.manifest.frozen, map_file(path))
        self.has_frozen = True

    def train(self, work: Work, extra_seed: str = "") -> Payload:
        """Score, then train. The tensors may be the model's memory, valid until the next call."""
        assignment, inputs = work.assignment, work.inputs
        if assignment.HasField("own"):
            return train_own(work)
        self.hooks.extra_seed = extra_seed
        update = self.work(assignment, inputs, work.check)
        if update.examples and not update.defect:
            update.defect = personal_defect(self.weights)
        if not update.examples or update.defect:
            return Payload(update, [])
        if not self._has_trained and not self._holds_frozen():
            raise SharedError(
                "Training changed a parameter with requires_grad=False, and those never travel "
                "back. Make it a buffer, with register_buffer, to have it averaged."
            )
        self._has_trained = True
        for name, pieces in self.site_state(self.hooks).items():
            if pieces:
                update.state[name].CopyFrom(work.save(pieces).to_proto())
        update.lost_memory = "memory" in assignment.anchor.state.keys() - inputs.state.keys()
        return Payload(update, [*self.weights.pack(self.packing), *self.hooks.sums])

    def work(self, assignment: pb.Assignment, inputs: Inputs, check: Check) -> pb.Update:
        try:
            return self.trainer.work(assignment, inputs, self.hooks_for(assignment), check)
        except Withdrawn:
            self.weights.refresh()
            raise

    def finish(self, work: Work, folder: Path) -> None:
        """Take up the site's final model. A task may save it into `folder`."""
        self.train(work)

    @users_code()
    def site_state(self, hooks: AlgorithmHooks) -> dict[str, list[Bytes]]:
        """What the site carries to its next round, by name. It holds only if the update counts."""
        return {"memory": hooks.finish(), "personal": pack_personal(self.weights)}

    def _holds_frozen(self) -> bool:
        return Blob.of(self.weights.pack(self.weights.manifest.frozen)) == self.frozen


def training_purpose(assignment: pb.Assignment) -> str:
    """For the seed of its training. A site that trains one global again draws anew."""
    return f"train {assignment.repeat}" if assignment.repeat else "train"


def read_recipe(run_info: pb.RunInfo) -> Recipe:
    try:
        return Recipe.model_validate(from_table(run_info.recipe))
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise SharedError(
            f"This worker does not understand the job's {key}. Give it the coordinator's version "
            "of fedstride."
        ) from None


class Work:
    """One assignment at its site. `save` stores what the site carries to its next round."""

    def __init__(
        self,
        session: Session,
        assignment: pb.Assignment,
        find_inputs: Callable[[], Inputs],
        save: Callable[[Iterable[Bytes]], Blob],
        check: Check = lambda: None,
    ) -> None:
        self.session, self.assignment = session, copy.copy(assignment)
        self._find_inputs, self.save, self.check = find_inputs, save, check

    @cached_property
    def inputs(self) -> Inputs:
        return self._find_inputs()

    @property
    def sums(self) -> Sums:
        return sums_of(self.assignment)

    def length(self, trained: Payload) -> float:
        """How far the trainable parameters moved."""
        return lengths(self.session.packing, self.inputs.start, trained.tensors)["trainable"]


type Make = Callable[[], Payload]
type UpdateFilter = Callable[[Work, Make], Payload]
"""Changes the update that `make` gives, which is that of the filters before it in the list.

A filter that has an update already need not call `make`, and then nothing is trained.
"""


class Refused(Exception):
    """Raised by a filter, when the site must not train."""

    def __init__(self, reason: str, epsilon: float = 0) -> None:
        self.refusal = pb.Refusal(reason=reason, epsilon=epsilon)


def make_update(work: Work, filters: Iterable[UpdateFilter]) -> Upload:
    make: Make = partial(work.session.train, work)
    for each in filters:
        make = partial(each, work, make)
    try:
        update, tensors = make()
    except Lost:
        update, tensors = pb.Update(manifest_digest=work.session.weights.manifest.digest), []
        log.warning("the site's own model is damaged or missing, so it is not scored")
    except Refused as refused:
        refused.refusal.round_id.CopyFrom(work.assignment.round_id)
        return Upload(pb.UploadPart(refusal=refused.refusal))
    update.round_id.CopyFrom(work.assignment.round_id)  # a saved one may be of an earlier attempt
    return Upload(pb.UploadPart(update=update), tensors)
