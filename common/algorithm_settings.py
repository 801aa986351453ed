"""A job's [algorithm] table: which algorithm, and the keys that each one takes."""

import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, PositiveFloat, field_validator, model_validator

from fedstride.common.sections import FRACTION, OPTIONS, POSITIVE, Options, Section, any_case


class BuiltIn(NamedTuple):
    source: str
    defaults: dict[str, float | bool | None]


_ADAPTIVE: dict[str, float | bool | None] = {
    "lr": 0.01,
    "momentum": 0.9,
    "beta2": 0.99,
    "tau": 0.001,
}
BUILT_IN = {
    "stride": BuiltIn("fedstride.worker.stride:Stride", {"momentum": 0.8, "beta": None}),
    "stride-plus": BuiltIn("fedstride.algorithms.stride_plus:StridePlus", {"momentum": 0.85}),
    "fedavg": BuiltIn("fedstride.common.algorithm:Algorithm", {}),
    "fedavgm": BuiltIn(
        "fedstride.algorithms.fedavgm:FedAvgM",
        {"lr": 1.0, "momentum": 0.8, "nesterov": False, "worker_momentum": 0.0},
    ),
    "fedprox": BuiltIn("fedstride.algorithms.fedprox:FedProx", {"mu": 0.01}),
    "fedadam": BuiltIn("fedstride.algorithms.adaptive:FedAdam", _ADAPTIVE),
    "fedyogi": BuiltIn("fedstride.algorithms.adaptive:FedYogi", _ADAPTIVE),
    "scaffold": BuiltIn("fedstride.algorithms.scaffold:Scaffold", {"lr": 1.0}),
    "fedacg": BuiltIn("fedstride.algorithms.fedacg:FedACG", {"momentum": 0.85, "mu": 0.01}),
}
KEYS = {key for built_in in BUILT_IN.values() for key in built_in.defaults}
_NAMES = ", ".join(f'"{name}"' for name in BUILT_IN) + ', or your own as "file.py:Class"'


class AlgorithmSettings(Section):
    """A key that is None takes the algorithm's own default."""

    name: str = Field("stride", description=_NAMES)
    momentum: float | None = Field(None, ge=0, lt=1, description=FRACTION)
    beta: float | None = Field(None, ge=0, lt=1, description=FRACTION)
    lr: float | None = Field(None, gt=0, description=POSITIVE)
    nesterov: bool | None = Field(None, description="true or false")
    worker_momentum: float | None = Field(None, ge=0, lt=1, description=FRACTION)
    mu: float | None = Field(None, ge=0, description="a number, 0 or more")
    beta2: float | None = Field(None, ge=0, lt=1, description=FRACTION)
    tau: float | None = Field(None, gt=0, description=POSITIVE)
    options: Options = Field({}, description=OPTIONS)
    average: bool | None = Field(None, description="true or false")
    aggregate: Annotated[Literal["mean", "median", "trimmed-mean"], any_case] = Field(
        "mean", description='"mean", "median" or "trimmed-mean"'
    )
    trim: float | None = Field(None, gt=0, lt=0.5, description="a number above 0 and below 0.5")
    norm_bound: Annotated[PositiveFloat | Literal["median"] | None, any_case] = Field(
        None, description=f'{POSITIVE}, or "median"'
    )
    max_share: float | None = Field(None, gt=0, le=1, description="a number above 0, up to 1")

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        if re.fullmatch(r".*:\w+", name):
            return name
        if (built_in := name.lower().replace("_", "-")) not in BUILT_IN:
            raise ValueError(f"algorithm.name accepts {_NAMES}, not {name!r:.80}")
        return built_in

    @model_validator(mode="after")
    def _applicable(self) -> "AlgorithmSettings":
        if self.trim and self.aggregate != "trimmed-mean":
            raise ValueError('algorithm.trim does nothing without aggregate = "trimmed-mean"')
        if self.name not in BUILT_IN:
            return self
        if self.options:
            raise ValueError(f"algorithm.options is for an algorithm of your own, not {self.name}")
        # So that any job for stride can be compared with --set algorithm.name=fedavg.
        ignored = BUILT_IN["stride"].defaults.keys() if self.name == "fedavg" else set()
        for key in sorted(self._given().keys() - BUILT_IN[self.name].defaults.keys() - ignored):
            takers = ", ".join(name for name, each in BUILT_IN.items() if key in each.defaults)
            raise ValueError(f"algorithm.{key} is for {takers}, not {self.name}; remove it")
        return self

    @model_validator(mode="after")
    def _stable(self) -> "AlgorithmSettings":
        if self.name == "fedavgm":
            given = self.arguments()
            # The share of each global move that comes back in later ones, all told.
            if (total := given["momentum"] + given["lr"] * given["worker_momentum"]) >= 1:
                raise ValueError(
                    f"the momenta add up to divergence: algorithm.momentum + algorithm.lr * "
                    f"algorithm.worker_momentum is {total:g}, and must stay below 1"
                )
        return self

    @property
    def is_robust(self) -> bool:
        return self.aggregate != "mean" or self.norm_bound is not None

    def arguments(self) -> dict[str, Any]:
        """What the algorithm's class is built with."""
        given = self._given()
        if self.name not in BUILT_IN:
            return given | self.options
        return {key: given.get(key, usual) for key, usual in BUILT_IN[self.name].defaults.items()}

    def _given(self) -> dict[str, Any]:
        return self.model_dump(include=KEYS, exclude_none=True)
