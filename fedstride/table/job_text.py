"""The text of a table's job, as `fedstride init` writes it."""

import json
import re
from collections.abc import Mapping
from datetime import date

_HEAD = """\
task = "fedstride.table:Table"
rounds = 20

[workers]
count = 1  # the number of sites
# data = ["a.csv", "b.csv"]  # their files, to try the job on one host

[options]
"""
_INTRODUCTION = """\
# The sites describe their tables first, and the job takes its columns from all of them. With
# rounds = 0 it only describes. fedstride's docs/guides/tables.md explains every key.
"""


def job_text(options: Mapping[str, object]) -> str:
    return _HEAD + "".join(f"{key} = {toml_value(value)}\n" for key, value in options.items())


def job_without_sample(
    label: str, kind: str | None, header: list[str], keep: list[str], person: str | None
) -> str:
    given = {"label": label, "id": person, "header": header, "keep": keep}
    options: dict[str, object] = {key: value for key, value in given.items() if value}
    if kind:
        stated = "number" if kind == "regression" else "category"
        options[f"corrections.{toml_key(label)}.kind"] = stated
    return _INTRODUCTION + job_text(options)


def toml_key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else toml_value(name)


def toml_value(value: object) -> str:
    match value:
        case dict():
            return (
                "{ "
                + ", ".join(f"{key} = {toml_value(each)}" for key, each in value.items())
                + " }"
            )
        case list():
            return f"[{', '.join(map(toml_value, value))}]"
        case float() if value.is_integer() and abs(value) < 1e15:
            return str(int(value))
        case date():
            return f'"{value}"'
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
