"""A question to all sites, their answers as named sums, and what the answers come to.

An answer travels as a tally, so it passes under masks, and its sum is exact in any order.
"""

import base64
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from fedstride.common import limits
from fedstride.common.errors import FedstrideError, SharedError
from fedstride.common.scoring.tally import DIGITS, Layout, State, Tally, read_layout
from fedstride.common.tensors.dtypes import Array

_UNITS = 2.0 ** (48 * np.arange(DIGITS) - 120)  # a digit's 48 bits leave room for 2^15 additions
_METADATA = "fedstride.findings"
_LARGEST = 2.0**119

type Sums = Mapping[str, Array]
"""Arrays of whole or real numbers, whose shapes depend on the question alone."""


class Question(BaseModel):
    kind: str
    given: dict[str, Any] = {}


class Answers(NamedTuple):
    total: Sums
    sites: int
    by_site: Callable[[], Iterator[tuple[str, Sums]]]
    """Reads each site's answer in turn. There are none under masks."""


type Asking[Result] = Generator[Question, Answers, Result]


class Findings(BaseModel):
    """What the task is given on every host, before it builds its model."""

    description: dict[str, dict[str, Any]]
    """Each column's pooled statistics."""
    fitted: dict[str, Any] = {}
    """A model that the questions have settled, so that no round trains it."""
    is_portable: bool = False
    """Whether model files carry these, since a user's task may prepare its data by them."""

    @classmethod
    def metadata(cls, packed: bytes) -> dict[str, str]:
        """What a model's file holds of these findings, if there are any."""
        is_carried = packed and cls.unpack(packed).is_portable
        return {_METADATA: base64.b64encode(packed).decode()} if is_carried else {}

    @staticmethod
    def in_model(path: Path) -> bytes | None:
        """The packed findings that a model's file carries. Loading it will name any fault."""
        with suppress(OSError, SafetensorError, ValueError), safe_open(path, "numpy") as file:
            return base64.b64decode((file.metadata() or {}).get(_METADATA, "")) or None
        return None

    def pack(self) -> bytes:
        packed = zlib.compress(content := self.model_dump_json().encode())
        if len(packed) > limits.FINDINGS_BYTES or len(content) > limits.UNPACKED_FINDINGS_BYTES:
            raise FedstrideError("The description is too large to send. Describe fewer columns.")
        return packed

    @classmethod
    def unpack(cls, packed: bytes) -> Findings:
        content = zlib.decompressobj().decompress(packed, limits.UNPACKED_FINDINGS_BYTES)
        return cls.model_validate_json(content)


class Fit(NamedTuple):
    fitted: dict[str, Any]
    files: Mapping[str, bytes]
    """Results for the state folder, by name."""
    summary: str
    """How the fit ended, as in "the fit converged in 7 rounds"."""


def to_tally(sums: Sums) -> Tally:
    states, words = [], [np.zeros(3, np.int64)]  # the counts that every tally begins with
    for name, given in sums.items():
        values = np.asarray(given)
        if is_real := values.dtype.kind == "f":
            if not (np.abs(values) < _LARGEST).all():
                raise SharedError(f"The sum {name} is not finite, or is beyond {_LARGEST:.0e}.")
            values = _digits(values.astype(float))
        states.append(State(metric="", name=name, shape=np.shape(given), real=is_real))
        words += [values.astype(np.int64).ravel(), np.zeros(1, np.int64)]
    return Tally(Layout(kind="sums", states=tuple(states)).encode(), np.concatenate(words))


def from_tally(tally: Tally) -> Sums:
    parts, sums = tally.parts(), {}
    for index, state in enumerate(read_layout(tally.layout).states):
        words = parts[f"state {index}"]
        # From the top, where the digits of opposite numbers cancel exactly.
        sums[state.name] = (words * _UNITS)[..., ::-1].cumsum(-1)[..., -1] if state.real else words
    return sums


def _digits(values: Array) -> Array:
    """Each number as signed digits, the lowest first."""
    digits = np.empty((*values.shape, DIGITS))
    for place in reversed(range(DIGITS)):
        digits[..., place] = np.trunc(values / _UNITS[place])
        values = values - digits[..., place] * _UNITS[place]
    return digits
