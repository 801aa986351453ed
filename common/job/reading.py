"""Reads a job and the settings over it, and says which key is wrong and what it accepts."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import tomli
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from fedstride.common import limits
from fedstride.common.errors import FedstrideError
from fedstride.common.job.conflicts import refuse_idle_keys
from fedstride.common.job.schema import Job, Section

DEFAULT = "default"
"""As a setting's value, it removes the key. Within options it is text like any other."""


def read_job(path: Path | None, settings: Iterable[str] = ()) -> Job:
    """Reads a job file. `settings` are `--set` arguments, such as `local.lr=0.1`."""
    return build_job(path, map(parse_setting, settings))


def build_job(path: Path | None, changes: Iterable[Mapping[str, Any]]) -> Job:
    """The file's keys, then those of FEDSTRIDE_SET, then each nested mapping of `changes`."""
    table: dict[str, Any] = {"workers": {}} | (_read(path) if path else {})
    for change in [*map(parse_setting, _split(os.environ.get("FEDSTRIDE_SET", ""))), *changes]:
        _drop_replaced(table, change)
        _merge(table, change, [])
    try:
        job = Job.model_validate(table)
        refuse_idle_keys(job)
    except ValueError as error:
        problems = [str(error)]
        if isinstance(error, ValidationError):
            problems = list(dict.fromkeys(map(_explain, error.errors())))
        where = f"{path}: " if path else ""
        raise FedstrideError(f"{where}{'. '.join(problems)}.") from None
    return job


def with_defaults(job: Job, defaults: Mapping[str, Any]) -> Job:
    """The job, with these nested keys wherever it sets none."""
    table, given = dict[str, Any](), job.model_dump(exclude_unset=True)
    _merge(table, defaults, [])
    _drop_replaced(table, given)
    _merge(table, given, [])
    return Job.model_validate(table) if defaults else job


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(limits.JOB_BYTES + 1)
    if len(content) > limits.JOB_BYTES:
        raise FedstrideError(f"{path} is over {limits.JOB_BYTES >> 20} MiB, so it is not a job.")
    try:
        return tomli.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise FedstrideError(f"{path} is not valid TOML in UTF-8: {error}.") from None


def _merge(table: dict[str, Any], change: Mapping[str, Any], path: list[str]) -> None:
    """Merges key by key at every depth, so that the rest of each table stands."""
    for name, value in change.items():
        if isinstance(value, Mapping):
            if not isinstance(table.get(name), dict):
                if name in table and "options" not in path:
                    raise FedstrideError(f"The job's {'.'.join([*path, name])} is not a table.")
                table[name] = {}
            _merge(table[name], value, [*path, name])
        elif value == DEFAULT and "options" not in path:
            table.pop(name, None)
        else:
            table[name] = value


def _drop_replaced(table: dict[str, Any], change: Mapping[str, Any]) -> None:
    """Drops a key that the change replaces with another, as `steps` replaces `epochs`."""
    old, new = table.get("workers"), change.get("workers")
    if isinstance(old, dict) and isinstance(new, Mapping) and isinstance(new.get("sites"), list):
        old.pop("count", None)
    for section, pair in (
        ("local", {"epochs", "steps", "seconds"}),
        ("algorithm", {"momentum", "beta"}),
    ):
        old, new = table.get(section), change.get(section)
        if isinstance(old, dict) and isinstance(new, Mapping):
            is_own = ":" in str(new.get("name", old.get("name")))  # which may take both
            if not is_own and any(new.get(key, DEFAULT) != DEFAULT for key in pair):
                table[section] = {key: old[key] for key in old if key not in pair}


def _split(text: str) -> Iterator[str]:
    """FEDSTRIDE_SET's settings. Each starts at a KEY= that is outside quotes and brackets."""
    pieces = re.split(r"(?<=\s)(?=[\w.-]+\s*=)", text.strip()) if text.strip() else []
    while pieces:
        count = 1
        if re.match(r"[^=]*=\s*[\"'[{]", pieces[0]):
            ends = range(1, len(pieces) + 1)
            count = next((end for end in ends if _holds_toml("".join(pieces[:end]))), 1)
        yield "".join(pieces[:count])
        del pieces[:count]


def _holds_toml(setting: str) -> bool:
    with suppress(ValueError, RecursionError):
        return bool(tomli.loads("value =" + setting.partition("=")[2]))
    return False


def parse_setting(setting: str) -> dict[str, Any]:
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not equals or not key:
        raise FedstrideError(f"--set takes KEY=VALUE, such as local.lr=0.1, not {setting!r}.")
    return nested(key, parse_value(text))


def nested(key: str, value: object) -> dict[str, Any]:
    """`local.lr` and 0.1 give {"local": {"lr": 0.1}}."""
    first, dot, rest = key.partition(".")
    return {first: nested(rest, value) if dot else value}


def parse_value(text: str) -> object:
    """A TOML value, one that TOML spells otherwise (.5, True), or else bare text."""
    if text.lower() in ("true", "false"):
        text = text.lower()
    try:
        return tomli.loads(f"value = {text}")["value"]
    except ValueError, RecursionError:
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
    accepted, most = fields[key].description or "", error.get("ctx", {}).get("le")
    if most and not re.search("to |below", accepted):  # too far off to mention otherwise
        accepted += f", up to {most}"
    return f"{key} accepts {accepted}, not {error['input']!r:.80}"


def _nearest(key: str, known: Iterable[str]) -> str:
    key = key.lower().replace("learning_rate", "lr")

    def likeness(candidate: str) -> float:
        # The last part weighs most, so that a key under the wrong table finds its place.
        last_parts = key.rpartition(".")[2], candidate.rpartition(".")[2]
        whole = difflib.SequenceMatcher(None, key, candidate).ratio()
        return whole + 2 * difflib.SequenceMatcher(None, *last_parts).ratio()

    return max(known, key=likeness)
