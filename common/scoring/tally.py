"""A tally: the counts and sums behind pooled scores, as integers that add up across sites."""

import functools
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from fedstride.common.scoring.wide import LIMBS
from fedstride.common.tensors.dtypes import Array

MAX_WORDS = 350_000  # 2.8 MB, even if nothing compresses
MAX_LAYOUT_BYTES = 32_768
MAX_CONFUSION_CLASSES = 100
CALIBRATION_BINS = 10
MOMENTS = 9
DIGITS = 5
"""The words of a real number among the named sums of an analysis."""

type Kind = Literal["binary", "classes", "labels", "regression", "own", "sums"]
type Size = Annotated[int, Field(ge=0, lt=2**32)]


class State(BaseModel, frozen=True, extra="forbid"):
    """One state tensor of a task's torchmetrics object, or one named sum of an analysis."""

    metric: str
    name: str
    shape: Annotated[tuple[Size, ...], Field(max_length=8)]
    real: bool


class Layout(BaseModel, frozen=True, extra="forbid"):
    """What the words of a tally mean. It holds no data."""

    kind: Kind
    columns: Annotated[int, Field(ge=1, lt=2**32)] = 1
    """The number of classes, labels or outputs. Two classes are one column, the positive class."""
    bins: Size = 0
    """The histograms' bins over all columns, or 0 if the scores need only counts."""
    grid: Size = 0
    """The checksum of the grid that made the bins."""
    states: tuple[State, ...] = ()

    def encode(self) -> bytes:
        return self.model_dump_json(exclude_defaults=True).encode()

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each part, in the order of the words."""
        shapes: dict[str, tuple[int, ...]] = {
            "examples": (),
            # These two count the sites where it is so.
            "many_rows": (),  # an example has many rows, such as pixels or tokens
            "not_finite": (),
        }
        if self.kind == "regression":
            shapes |= {"rows": (self.columns,), "moments": (self.columns, MOMENTS, LIMBS)}
        elif self.kind not in ("own", "sums"):
            shapes |= {
                # These two count sites as well.
                "logits": (),  # some output cannot be a probability
                "thresholded": (),  # a decision is a logit's sign, and not the largest logit
                "counts": (self.columns, 4),  # TP, FP, FN, TN
            }
            if self.kind == "classes" and self.columns <= MAX_CONFUSION_CLASSES:
                shapes["confusion"] = (self.columns, self.columns)
            if self.bins:
                shapes |= {
                    "histogram": (self.bins, 2),  # negatives, positives
                    "calibration": (CALIBRATION_BINS, 2),  # came false, came true
                    "confidence": (CALIBRATION_BINS, LIMBS),  # sums of probabilities
                    "brier": (2, LIMBS),  # the sum of the rows' scores, and of their squares
                }
        width = DIGITS if self.kind == "sums" else LIMBS
        for index, state in enumerate(self.states):
            shapes[f"state {index}"] = (*state.shape, width) if state.real else state.shape
            shapes[f"state {index} not_finite"] = ()
        return shapes

    def word_count(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes().values())


@functools.lru_cache(maxsize=32)
def read_layout(layout: bytes) -> Layout:
    """The checked layout. Raises ValueError if it is malformed or too large."""
    if len(layout) > MAX_LAYOUT_BYTES:
        raise ValueError("the tally's layout is too long")
    try:
        read = Layout.model_validate_json(layout)
    except ValidationError:
        raise ValueError("the tally's layout is malformed") from None
    fewest = {"classes": 3, "labels": 2}.get(read.kind, 1)
    most = 1 if read.kind in ("binary", "own", "sums") else math.inf
    empty = any(0 in state.shape for state in read.states)
    if read.encode() != layout or not fewest <= read.columns <= most or empty:
        raise ValueError("the tally's layout is malformed")
    if read.word_count() > MAX_WORDS:
        raise ValueError(f"the tally has more than {MAX_WORDS:,} words")
    return read


def word_count(layout: bytes) -> int:
    return read_layout(layout).word_count()


def describe(layout: bytes) -> str:
    """The layout in a few words, such as "10 classes"."""
    read = read_layout(layout)
    text = {
        "binary": "2 classes",
        "classes": f"{read.columns} classes",
        "labels": f"{read.columns} labels",
        "regression": f"{read.columns} regression output{'s' * (read.columns > 1)}",
        "own": "no built-in score",
        "sums": "an answer",
    }[read.kind]
    if read.states:
        size = sum(math.prod(state.shape) for state in read.states)
        text += f" and {size} numbers of torchmetrics state"
    return text


@dataclass(frozen=True, eq=False)
class Tally:
    """Tallies of equal layout pool by the wrapping addition of their int64 words."""

    layout: bytes
    words: Array

    def __post_init__(self) -> None:
        if self.words.dtype != np.int64 or self.words.shape != (word_count(self.layout),):
            raise ValueError("the tally's words do not fit its layout")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tally):
            return NotImplemented
        return self.layout == other.layout and np.array_equal(self.words, other.words)

    @classmethod
    def of(cls, layout: Layout, parts: Mapping[str, Array | int]) -> Self:
        words = [np.asarray(parts[name], np.int64).ravel() for name in layout.shapes()]
        return cls(layout.encode(), np.concatenate(words))

    def parts(self) -> dict[str, Array]:
        """A view of each part of the words."""
        parts, start = {}, 0
        for name, shape in read_layout(self.layout).shapes().items():
            parts[name] = self.words[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)
        return parts

    def pack(self) -> bytes:
        return zlib.compress(self.words.astype("<i8", copy=False).tobytes(), 1)

    @classmethod
    def unpack(cls, layout: bytes, data: bytes) -> Self:
        """The inverse of `pack`. It inflates no more than the layout has room for."""
        size = 8 * word_count(layout)
        inflater = zlib.decompressobj()
        try:
            raw = inflater.decompress(data, size + 1)
        except zlib.error:
            raise ValueError("the tally's words are malformed") from None
        if len(raw) != size or not inflater.eof or inflater.unused_data:
            raise ValueError("the tally's words do not fit its layout")
        return cls(layout, np.frombuffer(raw, "<i8").astype(np.int64))
