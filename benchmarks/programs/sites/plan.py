"""The numbers that every contender is given."""

from typing import NamedTuple

BATCH, LR = 50, 0.05


class Plan(NamedTuple):
    sites: int  # which share the 60,000 training examples equally
    per_round: int
    rounds: int
