"""The job: what to train, with whom, and how."""

from typing import Annotated, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

from fedstride.common import limits, values
from fedstride.common.errors import FedstrideError

_any_case = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Count = Annotated[int, Field(ge=1, le=10**9)]


class Section(BaseModel):
    """Each field's description completes "it accepts ..." in error messages."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class Workers(Section):
    count: Count = Field(le=limits.SITES, description=f"a whole number from 1 to {limits.SITES}")
    per_round: Count | None = Field(None, description="a whole number from 1 to workers.count")
    quorum: Count | None = Field(None, description="a whole number from 1 to workers.per_round")
    deadline: float | None = Field(None, gt=0, description="seconds, above 0")
    lease: float = Field(30.0, ge=1, le=86_400, description="seconds, from 1 to 86400")
    data: list[str] | None = Field(None, description="a list of paths, one for each worker")

    @model_validator(mode="after")
    def _consistent(self) -> "Workers":
        chosen = self.per_round or self.count
        if chosen > self.count:
            raise ValueError(f"workers.per_round accepts at most workers.count, {self.count}")
        if self.quorum and self.quorum > chosen:
            raise ValueError(f"workers.quorum accepts at most the {chosen} chosen for a round")
        if self.data is not None and len(self.data) != self.count:
            raise ValueError(
                f"workers.data lists {len(self.data)} paths; it needs one for each of the "
                f"{self.count} workers"
            )
        return self


class Local(Section):
    epochs: Count | None = Field(None, description="a whole number, 1 or more")
    steps: Count | None = Field(None, description="a whole number, 1 or more")
    batch_size: Count = Field(32, description="a whole number, 1 or more")
    lr: float = Field(0.05, ge=0, description="a number, 0 or more")

    @model_validator(mode="after")
    def _one_length(self) -> "Local":
        if self.epochs and self.steps:
            raise ValueError("set local.epochs or local.steps, not both")
        return self


class Algorithm(Section):
    name: Annotated[Literal["stride", "fedavg"], _any_case] = Field(
        "stride", description='"stride" or "fedavg"'
    )
    momentum: float = Field(0.8, ge=0, lt=1, description="a number from 0 to below 1")
    beta: float | None = Field(None, ge=0, lt=1, description="a number from 0 to below 1")
    aggregate: Annotated[Literal["mean"], _any_case] = Field("mean", description='"mean"')


class Transport(Section):
    compression: Annotated[Literal["none", "int8", "int4"], _any_case] = Field(
        "none", description='"none", "int8" or "int4"'
    )


class Privacy(Section):
    secure_aggregation: Literal[False] = Field(False, description="false")


class Recipe(Section):
    """The part of a job that is sent to workers. It names no code and no site's files."""

    seed: int = Field(0, ge=0, lt=2**63, description="a whole number, 0 or more")
    options: dict[str, JsonValue] = Field(
        {}, description="text, numbers, true or false, and lists and tables of them"
    )
    local: Local = Field(Local(), description="a table")
    algorithm: Algorithm = Field(Algorithm(), description="a table")
    transport: Transport = Field(Transport(), description="a table")
    privacy: Privacy = Field(Privacy(), description="a table")

    @field_validator("options")
    @classmethod
    def _sendable(cls, options: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if values.depth(options) > limits.OPTIONS_DEPTH:
            raise ValueError(f"options may be nested {limits.OPTIONS_DEPTH} deep at most")
        try:
            size = values.to_table(options).ByteSize()
        except ValueError:
            raise ValueError("options accepts whole numbers of up to 64 bits") from None
        if size > limits.OPTIONS_BYTES:
            raise ValueError(f"options may hold {limits.OPTIONS_BYTES >> 10} KiB at most")
        return options


class Job(Recipe):
    task: str = Field(pattern=r"^.+:\w+$", description='"file.py:Class" or "package.module:Class"')
    rounds: Count = Field(description="a whole number, 1 or more")
    workers: Workers = Field(description="a table that holds at least count")

    def recipe(self) -> dict[str, JsonValue]:
        return self.model_dump(include=set(Recipe.model_fields))


def split_task_name(name: str) -> tuple[str, str]:
    source, _, class_name = name.rpartition(":")
    if not source or not class_name.isidentifier():
        raise FedstrideError(f"Name the task as file.py:Class or package.module:Class, not {name}.")
    return source, class_name
