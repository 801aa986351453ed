"""What a site's owner demands of a job, and what a worker keeps to itself."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedstride.common.blobs import Bytes
from fedstride.common.errors import SharedError
from fedstride.common.packing import Packing
from fedstride.common.privacy_settings import Guarantee, Privacy


@dataclass(frozen=True)
class Demands:
    secure_aggregation: bool = False
    per_example: Guarantee | None = None
    """It bounds all jobs of this state folder together."""

    @classmethod
    def of(cls, secure_aggregation: bool, epsilon: float | None, delta: float) -> "Demands":
        return cls(secure_aggregation, Guarantee(epsilon=epsilon, delta=delta) if epsilon else None)

    def check(self, offered: Privacy) -> None:
        if self.secure_aggregation and not offered.secure_aggregation:
            raise SharedError(
                "This site requires secure aggregation, and the job does not set "
                "privacy.secure_aggregation = true."
            )
        wanted, given = self.per_example, offered.per_example
        if wanted and not (
            given and given.epsilon <= wanted.epsilon and given.delta <= wanted.delta
        ):
            has = f"epsilon = {given.epsilon:g} and delta = {given.delta:g}" if given else "none"
            raise SharedError(
                f"This site requires privacy.per_example with epsilon at most {wanted.epsilon:g} "
                f"and delta at most {wanted.delta:g}, and the job has {has}."
            )


NO_DEMANDS = Demands()


def require_still_buffers(packing: Packing, start: Path, update: Iterable[Bytes]) -> None:
    """No noise covers buffers, so one that training changes must not leave the site."""
    for span, piece in packing.split(update):
        if span.role == "buffer" and piece != (before := span.read(start)):
            first = int((np.frombuffer(piece, "u1") != np.frombuffer(before, "u1")).argmax())
            name = packing.name_at(span, first * span.numbers // span.size)
            raise SharedError(changed_buffer(name))


def changed_buffer(name: str) -> str:
    return (
        f"Training changed the buffer {name}, which differential privacy cannot cover. In place of "
        "BatchNorm, use GroupNorm or LayerNorm."
    )
