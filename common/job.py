"""The job: what to train, with whom, and how."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, JsonValue, model_validator

from fedstride.common import limits
from fedstride.common.algorithm_settings import BUILT_IN, AlgorithmSettings
from fedstride.common.combinations import refuse_conflicts
from fedstride.common.errors import FedstrideError
from fedstride.common.metrics import direction
from fedstride.common.privacy_settings import Privacy
from fedstride.common.sections import OPTIONS, WHOLE, Count, Options, Section, any_case


class Workers(Section):
    count: int = Field(
        ge=1, le=limits.SITES, description=f"a whole number from 1 to {limits.SITES}"
    )
    per_round: Count | None = Field(None, description="a whole number from 1 to workers.count")
    quorum: Count | None = Field(None, description="a whole number from 1 to workers.per_round")
    deadline: float | None = Field(None, gt=0, description="seconds, above 0")
    lease: float = Field(30.0, ge=1, le=86_400, description="seconds, from 1 to 86400")
    data: list[str] | None = Field(None, description="a list of paths, one for each worker")

    @property
    def chosen(self) -> int:
        """How many a round asks for."""
        return self.per_round or self.count

    @model_validator(mode="after")
    def _consistent(self) -> "Workers":
        if self.chosen > self.count:
            raise ValueError(f"workers.per_round accepts at most workers.count, {self.count}")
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
    batch_size: Count = Field(32, description=WHOLE)
    lr: float = Field(0.05, ge=0, description="a number, 0 or more")

    @model_validator(mode="after")
    def _one_length(self) -> "Local":
        if self.epochs and self.steps:
            raise ValueError("set local.epochs or local.steps, not both")
        return self


class Transport(Section):
    compression: Annotated[Literal["none", "int8", "int4"], any_case] = Field(
        "none", description='"none", "int8" or "int4"'
    )


class Recipe(Section):
    """The part of a job that is sent to workers. It names no code and no site's files."""

    seed: int = Field(0, ge=0, le=2**63 - 1, description="a whole number, 0 or more")
    options: Options = Field({}, description=OPTIONS)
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
        return (
            {"higher": 1, "lower": -1}[self.better] if self.better else direction(self.metric) or 0
        )

    @model_validator(mode="after")
    def _directed(self) -> "Stop":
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
    """Empty in a job that names `weights`."""
    weights: str | None = Field(None, description="a safetensors file, in place of task")
    rounds: Count = Field(description=WHOLE)
    workers: Workers = Field(description="a table that holds at least count")
    stop: Stop = Field(Stop(), description="a table")

    @model_validator(mode="before")
    @classmethod
    def _weights_need_no_task(cls, table: object) -> object:
        return {"task": ""} | table if isinstance(table, dict) and table.get("weights") else table

    @model_validator(mode="after")
    def _one_model(self) -> "Job":
        if bool(self.task) == bool(self.weights):
            raise ValueError("set one of task and weights")
        return self

    @model_validator(mode="after")
    def _compatible(self) -> "Job":
        refuse_conflicts(self)
        return self

    def require_task(self, command: str) -> None:
        if not self.task:
            raise FedstrideError(
                f"This job names weights and no task, so `fedstride {command}` has nothing to "
                "train with. Serve it with `fedstride coordinator`, and start each site's script."
            )

    def recipe(self) -> dict[str, JsonValue]:
        recipe = self.model_dump(include=set(Recipe.model_fields))
        if self.algorithm.name not in BUILT_IN:  # its class's name, but not its file's
            recipe["algorithm"]["name"] = ":" + self.algorithm.name.rpartition(":")[2]
        return recipe


def split_name(name: str) -> tuple[str, str]:
    source, _, class_name = name.rpartition(":")
    if not source or not class_name.isidentifier():
        raise FedstrideError(f"Name it as file.py:Class or package.module:Class, not {name}.")
    return source, class_name
