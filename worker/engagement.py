"""A model, made ready for one run, and the updates that they give."""

import copy
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol

from pydantic import ValidationError

from fedstride.common.accounting import Mechanism
from fedstride.common.blobs import Blob, Bytes, map_file
from fedstride.common.compression import Codec
from fedstride.common.errors import SharedError, users_code
from fedstride.common.fixed_point import FixedPoint
from fedstride.common.job import Recipe
from fedstride.common.loading import imported_algorithm
from fedstride.common.moves import require_moves
from fedstride.common.privacy_settings import withhold
from fedstride.common.randomness import seed_everything
from fedstride.common.values import from_table
from fedstride.common.weights import Weights
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.discretion import require_still_buffers
from fedstride.worker.orders import Withdrawn
from fedstride.worker.outbox import Parcel
from fedstride.worker.steering import Inputs, Steering


class Trains(Protocol):
    def work(
        self,
        assignment: pb.Assignment,
        inputs: Inputs,
        steering: Steering,
        check: Callable[[], None],
    ) -> pb.Update: ...


class _Salted(Steering):
    """With a `salt`, the round's shuffling and dropout are not those of the job's seed."""

    salt = ""

    def begin(self, assignment: pb.Assignment, inputs: Inputs, steps: int) -> None:
        super().begin(assignment, inputs, steps)
        if self.salt:
            seed_everything(0, self.salt, assignment.ticket.round)


class Engagement:
    """A subclass supplies the `trainer`: a task's, or a user's own loop."""

    trainer: Trains
    has_dp_sgd = False

    def __init__(self, welcome: pb.Welcome, weights: Weights) -> None:
        self.welcome, self._weights = welcome, weights
        self.digest = Blob.of([welcome.SerializeToString()]).digest
        self.frozen = Blob.from_proto(welcome.frozen)
        self.recipe = read_recipe(welcome)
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
        self._steering = _Salted(self._weights, algorithm, self.recipe.local.lr)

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
    ) -> Parcel:
        """`train`, then `encode`. `save` stores what the site carries to its next round."""
        return self.encode(self.train(assignment, inputs, save, check), inputs, save)

    def train(
        self,
        assignment: pb.Assignment,
        inputs: Inputs,
        save: Callable[[Iterable[Bytes]], Blob],
        check: Callable[[], None],
        salt: str = "",
    ) -> Parcel:
        """The parcel's tensors may be the model's own memory, valid until the next call."""
        self._steering.salt = salt
        try:
            update = self.trainer.work(assignment, inputs, self._steering, check)
        except Withdrawn:
            self._weights.refresh()
            raise
        if self.recipe.privacy.is_differential:
            withhold(update)
        if not update.examples or update.defect:
            return Parcel(update, [])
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
        return Parcel(update, list(self._weights.pack(self.packing)))

    def encode(
        self, trained: Parcel, inputs: Inputs, save: Callable[[Iterable[Bytes]], Blob]
    ) -> Parcel:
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
            return Parcel(update, [])
        if self.codec:
            tensors, residual = self.codec.encode(
                inputs.start, tensors, inputs.state.get("residual"), save
            )
            update.state["residual"].CopyFrom(residual.to_proto())
        return Parcel(update, tensors)

    @users_code()
    def _site_state(self) -> dict[str, list[Bytes]]:
        """What the site carries to its next round, by name. It holds only if the update counts."""
        return {"memory": self._steering.finish()}

    def _holds_frozen(self) -> bool:
        return Blob.of(self._weights.pack(self._weights.manifest.frozen)) == self.frozen


def read_recipe(welcome: pb.Welcome) -> Recipe:
    try:
        return Recipe.model_validate(from_table(welcome.recipe))
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise SharedError(
            f"This worker does not understand the job's {key}. Give it the coordinator's version "
            "of fedstride."
        ) from None
