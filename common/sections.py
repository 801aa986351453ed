"""What the tables of a job have in common."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

from fedstride.common import limits, values

FRACTION = "a number from 0 to below 1"
POSITIVE = "a number above 0"
WHOLE = "a whole number, 1 or more"
OPTIONS = "text, numbers, true or false, and lists and tables of them"


class Section(BaseModel):
    """Each field's description completes "it accepts ..." in error messages."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


def _sendable(options: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if values.depth(options) > limits.OPTIONS_DEPTH:
        raise ValueError(f"options may be nested {limits.OPTIONS_DEPTH} deep at most")
    try:
        size = values.to_table(options).ByteSize()
    except ValueError:
        raise ValueError("options accepts whole numbers of up to 64 bits") from None
    if size > limits.OPTIONS_BYTES:
        raise ValueError(f"options may hold {limits.OPTIONS_BYTES >> 10} KiB at most")
    return options


any_case = BeforeValidator(
    lambda value: value.lower().replace("_", "-") if isinstance(value, str) else value
)
Count = Annotated[int, Field(ge=1, le=10**9)]
Options = Annotated[dict[str, JsonValue], AfterValidator(_sendable)]
