"""What an algorithm is: a few hooks at the workers, and four at the coordinator.

A user's class holds both halves. The built-in ones are in `worker.algorithms` and
`coordinator.aggregation.algorithms`, so that neither side imports the other.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from fedstride.common.tensors.dtypes import Array

if TYPE_CHECKING:  # the coordinator's half needs no torch
    from torch import Tensor, nn


@dataclass
class LocalRound:
    """One worker's round. Each list has a tensor for each trainable parameter, in one order."""

    number: int
    steps: int
    """How many steps of the optimiser it takes. Under `local.seconds`, a guess until `finish`."""
    lr: float
    """The job's `local.lr`, before any schedule."""
    gap: int
    """Rounds since this worker's update last counted; 0 if none has. In asynchronous rounds, 1."""
    numbers: Mapping[str, float]
    """The coordinator's `Algorithm.numbers`."""
    parameters: list[Tensor]
    masked: list[bool]
    """Which parameters hold an infinity or a NaN, as a mask does."""
    read: Callable[[str], list[Tensor] | None]
    model: nn.Module
    optimizer: Any
    """The one whose steps are hooked. A script may have others."""
    step_share: float | None = None
    """Under `local.seconds`, the part of the round that the present step takes."""
    pace: float = 1.0
    """Set it in `begin` to multiply the optimiser's learning rates for this round."""
    betas: tuple[float, float] | None = None
    """Set it in `begin` to cap the optimiser's `betas` for this round."""
    keeps_optimizer: bool = False
    """Set it in `begin` to change the default of `local.keep_optimizer`."""
    cleanup: ExitStack = field(default_factory=ExitStack)
    """Closed when training ends, even by an error. Leave here whatever undoes your own hooks."""
    frozen: frozenset[int] = frozenset()
    """The positions of the parameters that are frozen at this step. Leave those as they are."""
    arrays: Mapping[str, Tensor] = field(default_factory=dict)
    """The coordinator's `Algorithm.arrays`, on the CPU."""
    sums: dict[str, Tensor] = field(default_factory=dict)
    """Float64 zeros on the CPU for each sum that is asked for. Add to them, or replace them."""

    @cached_property
    def start(self) -> list[Tensor]:
        """The round's global."""
        return self.read("start") or []

    @cached_property
    def anchor(self) -> list[Tensor] | None:
        """The global of `gap` rounds ago, for an algorithm that is `anchored`."""
        return self.read("anchor")

    @cached_property
    def memory(self) -> list[Tensor] | None:
        """What `finish` returned in that round."""
        return self.read("memory")

    @cached_property
    def shared(self) -> list[Tensor] | None:
        """The coordinator's `kept["shared"]`."""
        return self.read("shared")

    def minus(self, left: Sequence[Tensor], right: Sequence[Tensor]) -> list[Tensor]:
        """left - right, in float32 or wider, and 0 beside a mask's infinities."""
        from fedstride.common.training.weights import minus

        return minus(left, right, self.masked)


class Contributor(NamedTuple):
    """A site whose update counts."""

    examples: int
    steps: int


@dataclass(frozen=True)
class GlobalRound:
    """A round that the coordinator is closing."""

    number: int
    local_lr: float
    contributors: Sequence[Contributor]
    """None are listed under privacy.per_site."""
    federation_examples: float
    """Of all sites; one that has not answered yet is taken to be of the mean size."""
    turnout: float
    """The share of the sites that took part."""
    sums: Mapping[str, Array] = field(default_factory=dict)
    """The contributors' `LocalRound.sums`, each times its share of the mean, added in float64."""
    part: float = 1.0
    """In asynchronous rounds, its updates for each site of the federation."""


@dataclass
class Block:
    """A stretch of the trainable numbers, flat, in float32 or wider. None is infinite."""

    round: GlobalRound
    start: Array
    mean: Array
    """The aggregate of the updates."""
    updates: Callable[[], Iterator[Array]]
    """Each contributor's own, in order, unless the job keeps them private."""
    kept: dict[str, Array] = field(default_factory=dict)
    """The algorithm's state for these numbers, which starts at 0. Change it in place."""


class Algorithm:
    """FedAvg, unless hooks are overridden. Built anew for each round, on both sides."""

    anchored = False
    """Whether workers read `LocalRound.anchor`."""
    keeps: tuple[str, ...] = ()
    """Names in `Block.kept`. The one named "shared" is sent to workers with each global."""
    looks_ahead = False
    """Whether the model is the mean itself, and the global only the place to train from."""
    averages = False
    """The default of `algorithm.average`."""
    coarse_sums: tuple[str, ...] = ()
    """The names of the sums whose numbers lie from -1 to 1, and travel in float16."""
    update_bytes: int
    """In `declare_sums`: what an update's tensors take on the wire."""
    may_see_buffers = False
    """On the coordinator: whether a block may be a buffer's, since the weights file cannot say."""
    numbers: dict[str, float]
    """On the coordinator: kept from round to round, and sent to workers."""
    arrays: dict[str, Array]
    """The same, for numpy arrays."""
    kept_arrays: dict[str, Array]
    """The same, but never sent. All three are empty at first, and after a rollback."""

    def declare_sums(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Sequence[int]]:
        """On the coordinator: the shape of each sum, given those of the trainable tensors.

        Differential privacy allows none, and robust aggregation only coarse ones.
        """
        return {}

    def begin(self, local: LocalRound) -> None:
        """On a worker, with the global loaded."""

    def before_step(self, local: LocalRound) -> None:
        """On a worker, when the gradients are ready."""

    def after_step(self, local: LocalRound) -> None:
        """On a worker, after each step of the optimiser."""

    def finish(self, local: LocalRound) -> list[Tensor] | None:
        """On a worker, at the end. Returns its next `memory`, which holds if the update counts."""
        return None

    def prepare(self, closing: GlobalRound) -> None:
        """On the coordinator, before the first block. It may set this round's `keeps`."""

    def combine(self, block: Block) -> Array:
        """On the coordinator: this block of the next global."""
        return block.mean

    def conclude(self, closing: GlobalRound) -> None:
        """On the coordinator, after the last block."""
