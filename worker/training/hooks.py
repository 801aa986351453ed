"""Applies the job's algorithm around the steps of a local loop, whoever runs that loop."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.numpy import load
from torch import Tensor

from fedstride.common.algorithm import Algorithm, LocalRound
from fedstride.common.errors import SharedError
from fedstride.common.storage.blobs import Bytes, map_file
from fedstride.common.tensors.manifest import Manifest
from fedstride.common.tensors.sums import NO_SUMS, Sums
from fedstride.common.training.loading import seed_everything
from fedstride.common.training.weights import (
    Weights,
    as_bytes,
    is_masked,
    parameters_of,
    unpack,
    widened,
)
from fedstride.proto import federation_pb2 as pb

type Check = Callable[[], None]
"""Raises if the round is over."""
type Changes = list[tuple[dict[str, Any], str, Any]]
"""Each group of an optimiser that was changed, with the key and its earlier value."""
_requires_grad = attrgetter("requires_grad")


class Inputs(NamedTuple):
    """The files that an assignment names, as far as this worker has them."""

    start: Path
    anchor: Path | None = None
    shared: Path | None = None
    state: Mapping[str, Path] = {}
    """What the site has carried from its last round that counted, by name."""
    arrays: Path | None = None

    def paths(self) -> list[Path]:
        named = self.start, self.anchor, self.shared, self.arrays, *self.state.values()
        return [path for path in named if path]

    def moved(self, move: Callable[[Path], Path]) -> Inputs:
        """The same files, in another place."""
        others = self.anchor, self.shared, self.arrays
        anchor, shared, arrays = (move(path) if path else None for path in others)
        state = {name: move(path) for name, path in self.state.items()}
        return Inputs(move(self.start), anchor, shared, state, arrays)


def sums_of(assignment: pb.Assignment) -> Sums:
    return Sums(Manifest.from_proto(assignment.sums)) if assignment.sums.tensors else NO_SUMS


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    """Its groups of parameters. A task's optimiser needs no more than `zero_grad` and `step`."""
    return getattr(optimizer, "param_groups", [])


def scale_rates(optimizer: Any, pace: float) -> Changes:
    """Multiplies its learning rates."""
    if pace == 1:
        return []
    changes = [(group, "lr", group["lr"]) for group in groups_of(optimizer) if group.get("lr")]
    for group, _, rate in changes:
        group["lr"] = rate * pace
    return changes


def _capped(beta: float | Tensor, cap: float) -> float | Tensor:
    return beta.clamp(max=cap) if isinstance(beta, Tensor) else min(beta, cap)


def undo(changes: Changes) -> None:
    for group, key, value in changes:
        group[key] = value


class AlgorithmHooks:
    """Train within `round`, call the two hooks around each step, and then call `finish`."""

    steps_taken = 0
    """In the round under way."""
    extra_seed = ""
    """If it is set, it decides the round's shuffling and dropout in place of the job's seed."""

    def __init__(self, weights: Weights, new_algorithm: Callable[[], Algorithm], lr: float) -> None:
        self._weights, self._new_algorithm, self._lr = weights, new_algorithm, lr
        # By address, so that a parameter that is a transposed view of another moves once.
        tied: dict[tuple[int, int], list[str]] = {}
        names: dict[tuple[int, int], str] = {}
        for spec in weights.manifest.tensors:
            own = weights.own.by_name[spec.name]
            if spec.role == "trainable" and own.role != "buffer" and spec.size:
                place = weights[spec.name].data_ptr(), spec.size
                names[place] = spec.name
                tied.setdefault(place, []).extend(own.names)
        self._names, self._ties = list(names.values()), list(tied.values())
        self._masked: set[str] = self._not_finite()
        self._has_begun = False

    @contextmanager
    def round(
        self, assignment: pb.Assignment, inputs: Inputs, steps: int, optimizer: Any
    ) -> Iterator[LocalRound]:
        self._open(assignment, inputs, steps, optimizer)
        with self._local.cleanup:
            with torch.no_grad():
                self._algorithm.begin(self._local)
            if self.extra_seed:
                seed_everything(0, self.extra_seed, self._local.number)
            yield self._local

    def adjust(self, optimizer: Any) -> Changes:
        """Give the optimiser the algorithm's pace and betas."""
        changes = scale_rates(optimizer, self._local.pace)
        if caps := self._local.betas:
            for group in (each for each in groups_of(optimizer) if "betas" in each):
                changes.append((group, "betas", group["betas"]))
                group["betas"] = (
                    *map(_capped, group["betas"], caps, strict=False),
                    *group["betas"][2:],
                )
        return changes

    def _open(self, assignment: pb.Assignment, inputs: Inputs, steps: int, optimizer: Any) -> None:
        self._algorithm, self.steps_taken = self._new_algorithm(), 0
        if not self._algorithm.anchored:
            inputs = inputs._replace(anchor=None)
        number = assignment.round_id.round
        if not self._has_begun:  # no later global gains an infinity
            self._masked, self._has_begun = self._masked | self._not_finite(), True
        self._sums = sums_of(assignment).manifest.moving.tensors
        arrays = load(bytes(map_file(inputs.arrays))) if inputs.arrays else {}
        self._local = LocalRound(
            number=number,
            steps=steps,
            lr=self._lr,
            gap=number - assignment.anchor.round if assignment.anchor.round else 0,
            numbers=dict(assignment.numbers),
            parameters=[self._weights[name] for name in self._names],
            masked=[name in self._masked for name in self._names],
            read=partial(self._read, inputs),
            model=self._weights.model,
            optimizer=optimizer,
            arrays={name: torch.tensor(values, device="cpu") for name, values in arrays.items()},
            sums={
                spec.name: torch.zeros(spec.shape, dtype=torch.float64, device="cpu")
                for spec in self._sums
            },
        )
        self._watched = parameters_of(self._weights.model)
        self._flags: list[bool] = []
        self._follow_freezing()
        self.corrects = type(self._algorithm).before_step is not Algorithm.before_step

    @property
    def has_masks(self) -> bool:
        """Whether a parameter held an infinity before any training."""
        return bool(self._masked)

    def before_step(self) -> None:
        if self.corrects:
            self._follow_freezing()
            with torch.set_grad_enabled(False):
                self._algorithm.before_step(self._local)

    def after_step(self) -> None:
        self.steps_taken += 1
        self._follow_freezing()
        with torch.set_grad_enabled(False):  # no_grad, at half its cost
            self._algorithm.after_step(self._local)

    @torch.no_grad()
    def finish(self) -> list[Bytes]:
        """Return the bytes of the worker's next memory, if any, and leave the sums' in `sums`."""
        self._follow_freezing()
        tensors = self._algorithm.finish(self._local)
        self.sums = self._pack_sums() if self._sums else []
        del self._algorithm, self._local  # they hold copies of the model
        if tensors is None:
            return []
        given = dict(zip(self._names, tensors, strict=True))
        pieces: list[Bytes] = []
        for spec in self._weights.manifest.moving.wide.tensors:
            like = widened(self._weights[spec.name])
            tensor = given.get(spec.name, like).to("cpu", like.dtype).reshape(spec.shape)
            pieces.append(as_bytes(tensor))
        return pieces

    def _pack_sums(self) -> list[Bytes]:
        sums = {
            name: torch.as_tensor(each, dtype=torch.float64, device="cpu")
            for name, each in self._local.sums.items()
        }
        given = {name: tuple(tensor.shape) for name, tensor in sums.items()}
        if wrong := given.items() ^ {(spec.name, spec.shape) for spec in self._sums}:
            raise SharedError(
                f"The algorithm's local.sums[{min(wrong)[0]!r}] does not have a name and a shape "
                "that its declare_sums gave."
            )
        return [
            sums[spec.name].detach().numpy().astype(spec.dtype).tobytes() for spec in self._sums
        ]

    def _follow_freezing(self) -> None:
        """Tells the algorithm which parameters are frozen, whenever that changes."""
        if (flags := list(map(_requires_grad, self._watched))) == self._flags:
            return
        self._flags, weights = flags, self._weights
        for spec in weights.manifest.frozen.tensors:
            if any(weights[name].requires_grad for name in spec.names):
                raise SharedError(
                    f"The parameter {spec.name} was unfrozen, but the run began with it frozen, so "
                    "it does not travel. Start a new run with it trainable in the task's model(), "
                    "or in the model given to save_weights, and freeze it in the training code."
                )
        self._local.frozen = frozenset(
            index
            for index, parameter in enumerate(self._local.parameters)
            if not parameter.requires_grad
            and not any(weights[name].requires_grad for name in self._ties[index])
        )

    def _not_finite(self) -> set[str]:
        return {name for name in self._names if is_masked(self._weights[name])}

    def _read(self, inputs: Inputs, which: str) -> list[Tensor] | None:
        if not (path := inputs.state.get(which) if which == "memory" else getattr(inputs, which)):
            return None
        moving = self._weights.manifest.moving
        tensors = unpack(moving if which in ("start", "anchor") else moving.wide, map_file(path))
        pairs = ((tensors[name], self._weights[name]) for name in self._names)
        return [tensor if own.is_cpu else tensor.to(own.device) for tensor, own in pairs]
