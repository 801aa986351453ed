"""The work that every contender does.

The model is 60 float32 tensors that start at zero. In a round each worker adds 1.0 to every
value and the coordinator takes the weighted mean, so the final model holds the number of rounds.
Only the standard library is imported, because each peer's environment imports this file.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

TENSORS = 60
EXAMPLES = 100  # each worker's weight in the mean
TOLERANCE = 1e-3  # far above float32 rounding, far below one lost update


@dataclass(frozen=True)
class Work:
    megabytes: float
    workers: int
    rounds: int

    @property
    def name(self) -> str:
        return f"{self.megabytes:g} MB x {self.workers}"

    @property
    def values_per_tensor(self) -> int:
        return round(self.megabytes * 1e6 / 4 / TENSORS)

    @property
    def model_bytes(self) -> int:
        return 4 * TENSORS * self.values_per_tensor

    def to_argument(self) -> str:
        return f"{self.megabytes},{self.workers},{self.rounds}"

    @classmethod
    def from_argument(cls, argument: str) -> Work:
        megabytes, workers, rounds = argument.split(",")
        return cls(float(megabytes), int(workers), int(rounds))

    def check(self, tensors: Iterable[Any], tolerance: float = TOLERANCE) -> None:
        """Raise unless these NumPy arrays or torch tensors are the right final model."""
        count = 0
        for count, tensor in enumerate(tensors, start=1):
            shape, dtype = tuple(tensor.shape), str(tensor.dtype)
            if shape != (self.values_per_tensor,) or not dtype.endswith("float32"):
                raise ValueError(f"final tensor {count} is {dtype} of shape {shape}")
            for value in float(tensor.min()), float(tensor.max()):
                if not abs(value - self.rounds) <= tolerance:  # written so that NaN fails
                    raise ValueError(f"final tensor {count} holds {value}, not {self.rounds}")
        if count != TENSORS:
            raise ValueError(f"the final model has {count} tensors, not {TENSORS}")
