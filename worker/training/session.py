"""A model, made ready for one run, and the updates that they give."""

import copy
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol

from pydantic import ValidationError

from fedstride.common.errors import SharedError, users_code
from fedstride.common.job.schema import Recipe, withhold
from fedstride.common.job.wire import from_table
from fedstride.common.privacy.accounting import Mechanism
from fedstride.common.privacy.fixed_point import FixedPoint
from fedstride.common.storage.blobs import Blob, Bytes, map_file
from fedstride.common.tensors.compression import Codec
from fedstride.common.tensors.deltas import require_moves
from fedstride.common.training.seeding import seed_everything
from fedstride.common.training.weights import Weights
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.algorithms import imported_algorithm
from fedstride.worker.privacy.policy import require_still_buffers
from fedstride.worker.rpc.directives import Withdrawn
from fedstride.worker.storage.outbox import Payload
from fedstride.worker.training.hooks import AlgorithmHooks, Inputs


class Trains(Protocol):
    def work(
        self,
        assignment: pb.Assignment,
        inputs: Inputs,
        hooks: AlgorithmHooks,
        check: Callable[[], None],
    ) -> pb.Update: ...


class _Salted(AlgorithmHooks):
    """With a `salt`, the round's shuffling and dropout are not those of the job's seed."""

    salt = ""

    def begin(self, assignment: pb.Assignment, inputs: Inputs, steps: int) -> None:
        super().begin(assignment, inputs, steps)
        if self.salt:
            seed_everything(0, self.salt, assignment.round_id.round)


class Session:
    """A subclass supplies the `trainer`: a task's, or a user's own loop."""

    trainer: Trains
    has_dp_sgd = False

    def __init__(self, run_info: pb.RunInfo, weights: Weights) -> None:
        self.run_info, self._weights = run_info, weights
        self.digest = Blob.of([run_info.SerializeToString()]).digest
        self.frozen = Blob.from_proto(run_info.frozen)
        self.recipe = read_recipe(run_info)
        if self.recipe.privacy.per_example and not self.has_dp_sgd:
            raise SharedError(
                "The job sets privacy.per_example, which a loop of your own cannot give. Run its "
                "task with `fedstride worker`."
            )
        self.packing = weights.manifest.moving
        self.codec = Codec.named(self.recipe.transport.compression, self.packing)
        self.fixed_point = FixedPoint.of(self.recipe.privacy, self.packing)
        self.has_frozen = self._holds_frozen()
        self._has_trained = False
        algorithm = imported_algorithm(self.recipe.algorithm)
        self._hooks = _Salted(self._weights, algorithm, self.recipe.local.lr)

    @property
    def cost(self) -> tuple[Mechanism, int] | None:
        """What each update spends of the site's own privacy budget."""
        return None

    def load_frozen(self, path: Path) -> None:
        self._weights.load(self._weights.manifest.frozen, map_file(path))
        self.has_frozen = True

    def work(
        self,
        assignment: pb.Assignment,
        inputs: Inputs,
        save: Callable[[Iterable[Bytes]], Blob],
        check: Callable[[], None],
    ) -> Payload:
        """`train`, then `encode`. `save` stores what the site carries to its next round."""
        return self.encode(self.train(assignment, inputs, save, check), inputs, save)

    def train(
        self,
        assignment: pb.Assignment,
        inputs: Inputs,
        save: Callable[[Iterable[Bytes]], Blob],
        check: Callable[[], None],
        salt: str = "",
    ) -> Payload:
        """The payload's tensors may be the model's own memory, valid until the next call."""
        self._hooks.salt = salt
        try:
            update = self.trainer.work(assignment, inputs, self._hooks, check)
        except Withdrawn:
            self._weights.refresh()
            raise
        if self.recipe.privacy.is_differential:
            withhold(update)
        if not update.examples or update.defect:
            return Payload(update, [])
        if not self._has_trained and not self._holds_frozen():
            raise SharedError(
                "Training changed a parameter with requires_grad=False, and those never travel "
                "back. Make it a buffer, with register_buffer, to have it averaged."
            )
        self._has_trained = True
        for name, pieces in self._site_state().items():
            if pieces:
                update.state[name].CopyFrom(save(pieces).to_proto())
        update.lost_memory = "memory" in assignment.anchor.state.keys() - inputs.state.keys()
        return Payload(update, list(self._weights.pack(self.packing)))

    def encode(
        self, trained: Payload, inputs: Inputs, save: Callable[[Iterable[Bytes]], Blob]
    ) -> Payload:
        """Check an update against the job's settings, and compress it."""
        update, tensors = copy.copy(trained.update), trained.tensors
        if not tensors:
            return trained
        if self.recipe.privacy.is_differential:
            require_still_buffers(self.packing, inputs.start, tensors)
        if self.fixed_point or self.recipe.algorithm.is_robust:
            require_moves(self.packing, inputs.start, tensors)
        if self.fixed_point and (defect := self.fixed_point.defect(inputs.start, tensors)):
            update.defect = defect
            return Payload(update, [])
        if self.codec:
            tensors, residual = self.codec.encode(
                inputs.start, tensors, inputs.state.get("residual"), save
            )
            update.state["residual"].CopyFrom(residual.to_proto())
        return Payload(update, tensors)

    @users_code()
    def _site_state(self) -> dict[str, list[Bytes]]:
        """What the site carries to its next round, by name. It holds only if the update counts."""
        return {"memory": self._hooks.finish()}

    def _holds_frozen(self) -> bool:
        return Blob.of(self._weights.pack(self._weights.manifest.frozen)) == self.frozen


def read_recipe(run_info: pb.RunInfo) -> Recipe:
    try:
        return Recipe.model_validate(from_table(run_info.recipe))
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise SharedError(
            f"This worker does not understand the job's {key}. Give it the coordinator's version "
            "of fedstride."
        ) from None
