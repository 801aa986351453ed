"""Reads a job from TOML, and says which key is wrong and what it accepts."""

import difflib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

import tomli
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from fedstride.common import limits
from fedstride.common.errors import FedstrideError
from fedstride.common.job import Job
from fedstride.common.sections import Section


def read_job(path: Path, settings: Iterable[str] = ()) -> Job:
    """`settings` are `--set` arguments, such as `local.lr=0.1`."""
    with path.open("rb") as file:
        content = file.read(limits.JOB_BYTES + 1)
    if len(content) > limits.JOB_BYTES:
        raise FedstrideError(f"{path} is over {limits.JOB_BYTES >> 20} MiB, so it is not a job.")
    try:
        table = tomli.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise FedstrideError(f"{path} is not valid TOML in UTF-8: {error}.") from None
    table.setdefault("workers", {})
    for setting in settings:
        _apply(setting, table)
    try:
        return Job.model_validate(table)
    except ValidationError as error:
        problems = dict.fromkeys(map(_explain, error.errors()))
        raise FedstrideError(f"{path}: {'. '.join(problems)}.") from None


def _apply(setting: str, table: dict[str, Any]) -> None:
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not equals or not key:
        raise FedstrideError(f"--set takes KEY=VALUE, such as local.lr=0.1, not {setting!r}.")
    *sections, name = key.split(".")
    for section in sections:
        table = table.setdefault(section, {})
        if not isinstance(table, dict):
            raise FedstrideError(f"--set {key}: {section} is not a table.")
    if key in ("local.epochs", "local.steps"):
        table.pop("epochs", None)
        table.pop("steps", None)
    table[name] = _parse(text)


def _parse(text: str) -> object:
    """A TOML value, one that TOML spells otherwise (.5, True), or else bare text."""
    if text.lower() in ("true", "false"):
        text = text.lower()
    try:
        return tomli.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return float(text) if text[:1] == "." and text[1:].isdecimal() else text


def _fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for kind in (field.annotation, *get_args(field.annotation)):
            if type(kind) is type(Section):
                yield from _fields(kind, f"{prefix}{name}.")


def _explain(error: ErrorDetails) -> str:
    fields = dict(_fields(Job))
    path = [str(part) for part in error["loc"]]
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] == "extra_forbidden":
        key = ".".join(path)
        return f"unknown key {key}; the nearest known one is {_nearest(key, fields)}"
    while ".".join(path) not in fields:
        path.pop()
    key = ".".join(path)
    if error["type"] == "missing":
        return f"{key} is required; it accepts {fields[key].description}"
    return f"{key} accepts {fields[key].description}, not {error['input']!r:.80}"


def _nearest(key: str, known: Iterable[str]) -> str:
    key = key.lower().replace("learning_rate", "lr")

    def likeness(candidate: str) -> float:
        # The last part weighs most, so that a key under the wrong table finds its place.
        last_parts = key.rpartition(".")[2], candidate.rpartition(".")[2]
        whole = difflib.SequenceMatcher(None, key, candidate).ratio()
        return whole + 2 * difflib.SequenceMatcher(None, *last_parts).ratio()

    return max(known, key=likeness)
