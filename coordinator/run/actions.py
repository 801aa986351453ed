"""What a run asks of its driver. Each is done before the run is advanced again."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fedstride.common.algorithm import GlobalRound
from fedstride.common.privacy.masks import Mask
from fedstride.common.storage.blobs import Blob
from fedstride.coordinator.rounds.round import Wait
from fedstride.coordinator.rounds.secure_sum import SecureSum
from fedstride.coordinator.run.metrics import FinalScores
from fedstride.coordinator.run.scores import Pool
from fedstride.coordinator.run.state import AlgorithmState, Checkpoint, Delta, Held
from fedstride.proto import federation_pb2 as pb


class Notify(NamedTuple):
    """The directives of these workers have changed."""

    names: Sequence[str]


class Withdraw(NamedTuple):
    """These workers' answers are no longer wanted, so their transfers must end."""

    names: Sequence[str]


class Commit(NamedTuple):
    """Make the state durable."""

    is_between_rounds: bool = True
    """Whether files may be removed too. A round under way needs its own."""


class Verify(NamedTuple):
    """Check a checkpoint's file, before it is sent to the sites."""

    checkpoint: Checkpoint


class Unmask(NamedTuple):
    """Call the sum's `open`, which takes too long for an event loop, and return what it gives."""

    secure_sum: SecureSum


class Spooled(NamedTuple):
    """The updates of a round, as they lie in the spool."""

    number: int
    shares: Mapping[int, float]
    """Each one's part of the mean, by its site's index and in that order."""
    residue: Sequence[Mask]
    """Under secure aggregation, the masks that cancel those left in the sum."""


class Stale(NamedTuple):
    """The updates in an asynchronous run's buffer, each with its share."""

    held: Sequence[Held]
    shares: Sequence[float]


class AddNoise(NamedTuple):
    """Store the noised mean of the clipped moves, and return its blob."""

    updates: Spooled
    deviation: float
    """The standard deviation of the noise on their sum."""


class Aggregate(NamedTuple):
    """Make the next global from these updates, or from a mean that is stored already.

    Returns a NextGlobal, or Diverged.
    """

    updates: Spooled | Stale | Blob
    closing: GlobalRound


class Measure(NamedTuple):
    """Pool the tallies of these reports, all of one layout. Returns a Measured, or None."""

    reports: Mapping[str, pb.Update]
    grid: bytes = b""
    is_final: bool = False
    """Whether the details are wanted, and a finer grid if this one is too coarse."""
    number: int = 0
    masked: Sequence[int] = ()
    """Under masks the words lie in that round's spool, by these indices of their sites."""
    residue: Sequence[Mask] = ()


class Measured(NamedTuple):
    pool: Pool
    finer_grid: bytes | None


class Analyse(NamedTuple):
    """Take in the answers to the last question, if any, and return the next, or else None."""

    answers: Measure | None


class CountRounds(NamedTuple):
    """Return, by site, the rounds up to this one in which its update counted."""

    last: int


class KeepModel(NamedTuple):
    """Move what the site of this index sent in this round into the store, and return its blob."""

    number: int
    site_index: int


class Publish(NamedTuple):
    checkpoint: Checkpoint
    scores: FinalScores
    is_new: bool = True
    """Whether the model is to be written too, and not only its scores."""


class NextGlobal(NamedTuple):
    checkpoint: Checkpoint
    step: Delta | None
    residual: Blob | None
    algorithm: AlgorithmState


class Diverged(Exception):
    """The next global is not finite. Its text says what diverged."""


type DiskAction = (
    Commit
    | Verify
    | Unmask
    | AddNoise
    | Aggregate
    | Measure
    | Analyse
    | CountRounds
    | KeepModel
    | Publish
)
type Action = Wait | Notify | Withdraw | DiskAction
