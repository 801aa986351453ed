"""The budget of differential privacy per site: the noise, the secret draw, and what is left.

Each move is clipped, all weigh alike, and their sum is divided by a number that the job fixes.
So one site moves the result by at most clip / that number, whoever else takes part.
"""

import math
from collections.abc import Sequence

from fedstride.common.job.schema import Guarantee, Job
from fedstride.common.privacy import secure_random
from fedstride.common.privacy.accounting import calibrate
from fedstride.common.storage.blobs import Blob
from fedstride.coordinator.rounds.round import Draw
from fedstride.coordinator.run.state import PrivacyState

_SWAMPED = 10  # times the typical initial weight


def noise_doubt(length: float, initial: float, parameters: int) -> str:
    """Says so if a private model of this `length` is all noise. Few weights may well be large."""
    weight, first = (each / math.sqrt(parameters) for each in (length, initial))
    if parameters < 100 or not first or weight <= max(_SWAMPED * first, 0.5):
        return ""
    return f"the noise has swamped it, taking a typical weight from {first:.2g} to {weight:.2g}"


class SiteBudget:
    def __init__(self, guarantee: Guarantee, job: Job, state: PrivacyState) -> None:
        self.guarantee, self._job, self._state = guarantee, job, state
        self.mechanism = calibrate(guarantee, job.workers.chosen / job.workers.count, job.rounds)

    @classmethod
    def of(cls, job: Job, state: PrivacyState) -> SiteBudget | None:
        return cls(job.privacy.per_site, job, state) if job.privacy.per_site else None

    @property
    def epsilon(self) -> float:
        return self._state.ledger.epsilon(self.guarantee.delta)

    @property
    def is_spent(self) -> bool:
        """Whether one more round would be too many."""
        is_affordable = self._state.ledger.plus(self.mechanism, 1).is_within(self.guarantee)
        return not (is_affordable or self._state.release)

    def draw(self, members: Sequence[str]) -> Draw | None:
        """Not from the job's seed: sampling only adds privacy if nobody can tell who was in."""
        if self._state.release:  # a crash came after it, and it is of these sites
            return Draw(self._state.survivors, quorum=0)
        if self.mechanism.rate == 1:
            return None
        chosen = secure_random.sample(len(members), self.mechanism.rate)
        return Draw([members[index] for index in chosen], quorum=0)

    def charge(self, release: Blob, names: list[str]) -> None:
        self._state.release, self._state.survivors = release, names
        self._state.ledger = self._state.ledger.plus(self.mechanism, 1)
        self._state.site_epsilon = self.epsilon

    def swamping(self, parameters: int, length: float) -> str | None:
        """Says so if the noise must outweigh both a model of this `length` and all its learning."""
        job, clip = self._job, self.guarantee.clip
        noise = self.mechanism.noise * clip * math.sqrt(job.rounds) / job.workers.chosen
        weight, learnt = (each / math.sqrt(parameters) for each in (length, clip * job.rounds))
        if noise <= max(_SWAMPED * weight, learnt):
            return None
        return (
            f"The noise of privacy.per_site will swamp the model: with {job.workers.chosen} sites "
            f"a round it adds about {noise:.2g} to each weight, where the initial ones are about "
            f"{weight:.2g} and training can move them by {learnt:.2g} at most. It takes hundreds "
            "of sites; with a few, use privacy.per_example."
        )
