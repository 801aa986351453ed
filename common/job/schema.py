"""The job's tables and keys: what to train, with whom, and how."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PositiveFloat,
    field_validator,
    model_validator,
)

from fedstride.common import limits
from fedstride.common.errors import FedstrideError
from fedstride.common.job import wire
from fedstride.common.job.conflicts import refuse_conflicts
from fedstride.common.metrics import direction
from fedstride.common.scoring.names import check_scores
from fedstride.proto import federation_pb2 as pb

FRACTION = "a number from 0 to below 1"
POSITIVE = "a number above 0"
WHOLE = "a whole number, 1 or more"
OPTIONS = "text, numbers, true or false, and lists and tables of them"


class Section(BaseModel):
    """A table of the job. Each field's description completes "it accepts ..." in errors."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


def _sendable(options: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if wire.depth(options) > limits.OPTIONS_DEPTH:
        raise ValueError(f"options may be nested {limits.OPTIONS_DEPTH} deep at most")
    try:
        size = wire.to_table(options).ByteSize()
    except ValueError:
        raise ValueError("options accepts whole numbers of up to 64 bits") from None
    if size > limits.OPTIONS_BYTES:
        raise ValueError(f"options may hold {limits.OPTIONS_BYTES >> 10} KiB at most")
    return options


any_case = BeforeValidator(
    lambda value: value.lower().replace("_", "-") if isinstance(value, str) else value
)
one_or_more = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Count = Annotated[int, Field(ge=1, le=10**9)]
Options = Annotated[dict[str, JsonValue], AfterValidator(_sendable)]


_ADAPTIVE = {"lr": 0.01, "momentum": 0.9, "beta2": 0.99, "tau": 0.001}
BUILT_IN: dict[str, Mapping[str, float | bool | None]] = {
    "stride": {"momentum": 0.8, "beta": None},
    "stride-plus": {"momentum": 0.85, "precondition": True},
    "fedavg": {},
    "fedavgm": {"lr": 1.0, "momentum": 0.8, "nesterov": False, "worker_momentum": 0.0},
    "fedprox": {"mu": 0.01},
    "fedadam": _ADAPTIVE,
    "fedyogi": _ADAPTIVE,
    "scaffold": {"lr": 1.0},
    "fedacg": {"momentum": 0.85, "mu": 0.01},
}
"""The keys that each built-in algorithm takes, with their defaults."""
_KEYS = {key for keys in BUILT_IN.values() for key in keys}
_NAMES = ", ".join(f'"{name}"' for name in BUILT_IN) + ', or your own as "file.py:Class"'


class AlgorithmSettings(Section):
    """The [algorithm] table. A key that is None takes the algorithm's own default."""

    name: str = Field("stride-plus", description=_NAMES)
    momentum: float | None = Field(None, ge=0, lt=1, description=FRACTION)
    beta: float | None = Field(None, ge=0, lt=1, description=FRACTION)
    precondition: bool | None = Field(None, description="true or false")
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
    def _consistent(self) -> AlgorithmSettings:
        if self.trim and self.aggregate != "trimmed-mean":
            raise ValueError('algorithm.trim does nothing without aggregate = "trimmed-mean"')
        if self.name not in BUILT_IN:
            return self
        if self.options:
            raise ValueError(f"algorithm.options is for an algorithm of your own, not {self.name}")
        # So that any job for our methods can be compared with --set algorithm.name=fedavg.
        ignored = (
            {*BUILT_IN["stride"], *BUILT_IN["stride-plus"]} if self.name == "fedavg" else set()
        )
        for key in sorted(self.given().keys() - BUILT_IN[self.name].keys() - ignored):
            takers = ", ".join(name for name, each in BUILT_IN.items() if key in each)
            raise ValueError(
                f"algorithm.{key} is for {takers}, not {self.name}; remove it, or change "
                "algorithm.name"
            )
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
        given = self.given()
        if self.name not in BUILT_IN:
            return given | self.options
        return {key: given.get(key, usual) for key, usual in BUILT_IN[self.name].items()}

    def given(self) -> dict[str, Any]:
        return self.model_dump(include=_KEYS, exclude_none=True)


class Guarantee(Section):
    """A guarantee of (epsilon, delta) differential privacy."""

    epsilon: float = Field(ge=0.01, le=1000, description="a number from 0.01 to 1000")
    delta: float = Field(1e-5, ge=1e-15, lt=1, description="a number from 1e-15 to below 1")
    clip: float = Field(1.0, gt=0, description=POSITIVE)


class Privacy(Section):
    secure_aggregation: bool = Field(False, description="true or false")
    range: float = Field(16.0, ge=1e-9, le=1e9, description="a number from 1e-9 to 1e9")
    per_site: Guarantee | None = Field(None, description="a table that holds at least epsilon")
    per_example: Guarantee | None = Field(None, description="a table that holds at least epsilon")

    @property
    def is_differential(self) -> bool:
        """Whether noise is added. A site then sends no buffers, sizes, losses or scores."""
        return bool(self.per_site or self.per_example)


def withhold(update: pb.Update) -> None:
    """Strip an update of all that no noise covers. Every site then weighs alike."""
    update.examples = min(update.examples, 1)
    update.steps = update.test_examples = update.probed_examples = 0
    update.first_loss = update.train_loss = 0.0
    update.test.clear()
    update.scored_examples.clear()
    update.ClearField("tally")


class Workers(Section):
    count: int = Field(
        ge=1, le=limits.SITES, description=f"a whole number from 1 to {limits.SITES}"
    )
    sites: list[str] | None = Field(None, min_length=1, description="a list of the sites' names")
    per_round: Count | None = Field(None, description="a whole number from 1 to workers.count")
    quorum: Count | None = Field(None, description="a whole number from 1 to workers.per_round")
    buffer: Count | None = Field(None, description="a whole number from 1 to workers.count")
    deadline: float | None = Field(None, gt=0, description="seconds, above 0")
    lease: float = Field(30.0, ge=1, le=86_400, description="seconds, from 1 to 86400")
    data: list[str] | None = Field(None, description="a list of paths, one for each worker")

    @property
    def chosen(self) -> int:
        """How many a round asks for."""
        return self.per_round or self.count

    @property
    def are_sampled(self) -> bool:
        return self.chosen < self.count

    def names(self) -> list[str]:
        """The sites of `run` and `simulate`."""
        return self.sites or [f"site-{index}" for index in range(self.count)]

    @model_validator(mode="before")
    @classmethod
    def _sites_give_the_count(cls, table: object) -> object:
        if isinstance(table, dict) and isinstance(sites := table.get("sites"), list) and sites:
            return {"count": len(sites)} | table
        return table

    @model_validator(mode="after")
    def _consistent(self) -> Workers:
        if self.sites and len(set(self.sites)) < len(self.sites):
            raise ValueError("workers.sites names a site twice")
        if self.sites and len(self.sites) != self.count:
            raise ValueError(
                f"workers.sites names {len(self.sites)} sites, and workers.count is {self.count}; "
                "remove the count, or set workers.count=default"
            )
        if self.chosen > self.count:
            raise ValueError(f"workers.per_round accepts at most workers.count, {self.count}")
        if self.buffer and self.buffer > self.count:
            raise ValueError(f"workers.buffer accepts at most workers.count, {self.count}")
        if self.quorum and self.quorum > self.chosen:
            raise ValueError(f"workers.quorum accepts at most the {self.chosen} chosen for a round")
        if self.data is not None and len(self.data) != self.count:
            raise ValueError(
                f"workers.data lists {len(self.data)} paths; it needs one for each of the "
                f"{self.count} workers"
            )
        return self

    def data_paths(self, folder: Path) -> list[Path]:
        paths = [folder / Path(each).expanduser() for each in self.data or []]
        for path in paths:
            if not path.exists():
                raise FedstrideError(f"workers.data names {path}, which does not exist.")
        return paths


class Local(Section):
    epochs: Count | None = Field(None, description=WHOLE)
    steps: Count | None = Field(None, description=WHOLE)
    seconds: float | None = Field(None, gt=0, le=10**6, description=POSITIVE)
    batch_size: Count = Field(32, description=WHOLE)
    lr: float = Field(0.05, ge=0, description="a number, 0 or more")
    schedule: Annotated[Literal["constant", "cosine", "linear"], any_case] = Field(
        "constant", description='"constant", "cosine" or "linear"'
    )
    warmup: float = Field(0.0, ge=0, description="a number of rounds, 0 or more")
    clip: float | None = Field(None, gt=0, description=POSITIVE)
    accumulate: Count = Field(1, description=WHOLE)
    precision: Annotated[Literal["float32", "bfloat16", "float16"], any_case] = Field(
        "float32", description='"float32", "bfloat16" or "float16"'
    )
    keep_optimizer: bool | None = Field(None, description="true or false")
    """If it is None, the algorithm decides."""
    personal: Annotated[list[str], one_or_more] = Field(
        [], max_length=limits.PATTERNS, description='a list of state-dict names, such as "head.*"'
    )
    finetune: int = Field(0, ge=0, le=10**4, description="a whole number of rounds, 0 or more")
    baseline: bool = Field(False, description="true or false")
    cross_site: bool = Field(False, description="true or false")

    @property
    def is_scheduled(self) -> bool:
        return self.schedule != "constant" or self.warmup > 0

    @model_validator(mode="after")
    def _one_length(self) -> Local:
        if sum(map(bool, (self.epochs, self.steps, self.seconds))) > 1:
            raise ValueError("set one of local.epochs, local.steps and local.seconds")
        return self


class Transport(Section):
    compression: Annotated[Literal["none", "int8", "int4"], any_case] = Field(
        "none", description='"none", "int8" or "int4"'
    )


class Recipe(Section):
    """The part of a job that is sent to workers. It names no code and no site's files."""

    seed: int = Field(0, ge=0, le=2**63 - 1, description="a whole number, 0 or more")
    options: Options = Field({}, description=OPTIONS)
    scores: Annotated[list[str], one_or_more, AfterValidator(check_scores)] = Field(
        [], description='a list of names, such as ["auroc", "f1"]'
    )
    local: Local = Field(Local(), description="a table")
    algorithm: AlgorithmSettings = Field(AlgorithmSettings(), description="a table")
    transport: Transport = Field(Transport(), description="a table")
    privacy: Privacy = Field(Privacy(), description="a table")


class Stop(Section):
    metric: str = Field("loss", description="the name of a test or holdout score")
    target: float | None = Field(None, description="a number")
    patience: Count | None = Field(None, description=WHOLE)
    min_change: float = Field(0.0, ge=0, description="a number, 0 or more")
    better: Annotated[Literal["higher", "lower"], any_case] | None = Field(
        None, description='"higher" or "lower"'
    )
    publish: Annotated[Literal["last", "best"], any_case] = Field(
        "last", description='"last" or "best"'
    )

    @property
    def is_set(self) -> bool:
        return self.target is not None or self.patience is not None

    @property
    def is_named(self) -> bool:
        """Whether the job goes by `metric`, if only to choose the best checkpoint."""
        return self.is_set or bool(self.model_fields_set & {"metric", "better"})

    @property
    def sign(self) -> int:
        """1 if higher is better, -1 if lower is, and 0 if nothing says."""
        if self.better:
            return 1 if self.better == "higher" else -1
        return direction(self.metric) or 0

    @model_validator(mode="after")
    def _directed(self) -> Stop:
        if not self.sign:
            raise ValueError(
                f"the name {self.metric!r:.80} does not say which way is better; set stop.better "
                'to "higher" or "lower"'
            )
        return self


class Job(Recipe):
    task: str = Field(
        pattern=r"^(.+:\w+)?$", description='"file.py:Class" or "package.module:Class"'
    )
    """Empty in a job for scripts, which names only `weights`."""
    weights: str | None = Field(None, description="a safetensors file of initial weights")
    rounds: int = Field(ge=0, le=10**9, description="a whole number, 0 or more")
    workers: Workers = Field(description="a table that holds at least count")
    stop: Stop = Field(Stop(), description="a table")

    @model_validator(mode="before")
    @classmethod
    def _weights_need_no_task(cls, table: object) -> object:
        return {"task": ""} | table if isinstance(table, dict) and table.get("weights") else table

    @model_validator(mode="after")
    def _consistent(self) -> Job:
        if not (self.task or self.weights):
            raise ValueError("set task, weights or both")
        refuse_conflicts(self)
        return self

    def require_task(self, command: str) -> None:
        if not self.task:
            raise FedstrideError(
                f"This job names weights and no task, so `fedstride {command}` has nothing to "
                "train with. Serve it with `fedstride coordinator`, and start each site's script."
            )

    def recipe(self) -> dict[str, JsonValue]:
        """The keys that workers are sent: none of a feature that is off, so that it stops nobody.

        Whatever decides the arithmetic is spelt out, since a worker's defaults may be other ones.
        """
        local, algorithm, privacy = self.local, self.algorithm, self.privacy
        own = {"algorithm": {"average", "trim", "max_share"}}  # the coordinator's alone
        keys = self.model_dump(include=set(Recipe.model_fields), exclude=own, exclude_defaults=True)
        length = {"steps": local.steps} if local.steps else {"epochs": local.epochs or 1}
        length = {} if local.seconds else length
        keys["seed"] = self.seed
        keys.setdefault("local", {}).update(length, batch_size=local.batch_size, lr=local.lr)
        if is_built_in := algorithm.name in BUILT_IN:
            given = {key: each for key, each in algorithm.arguments().items() if each is not None}
            keys.setdefault("algorithm", {}).update(given)
        # Of a user's own algorithm, the class's name, but not the file's.
        name = algorithm.name if is_built_in else ":" + algorithm.name.rpartition(":")[2]
        keys["algorithm"]["name"] = name
        if privacy.secure_aggregation or privacy.is_differential:
            spelt = privacy.model_dump(include={"range", "per_site", "per_example"})
            keys["privacy"] |= {key: value for key, value in spelt.items() if value}
        return keys


def split_name(name: str) -> tuple[str, str]:
    source, _, class_name = name.rpartition(":")
    if not source or not class_name.isidentifier():
        raise FedstrideError(f"Name it as file.py:Class or package.module:Class, not {name}.")
    return source, class_name
