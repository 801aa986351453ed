"""What a round can ask of its sites, in place of training the global."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fedstride.common.storage.blobs import Blob
from fedstride.coordinator.run.state import OwnModel


class Scoring(NamedTuple):
    """Each site scores a model on its test data."""

    model: Blob
    round: int
    """The round whose personal tensors go with the model."""
    own: Mapping[str, OwnModel] | None = None
    """By site, a model of its own to score in place of that. A site with none scores nothing."""
    grid: bytes = b""
    """The bins for pooled scores."""


class OwnTraining(NamedTuple):
    """Each site trains from a model by itself, and keeps what it makes."""

    model: Blob
    round: int
    rounds: Mapping[str, Sequence[int]]
    """By site, the rounds whose training it repeats."""
    share: bool = False
    """Whether the sites that allow it send their models too."""


class Asked(NamedTuple):
    """Each site answers a question about its data."""

    question: bytes


type Request = Scoring | OwnTraining | Asked
