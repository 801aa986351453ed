"""A job's keys, given as Python values, as the `--set` arguments that mean the same."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedstride.api import carried
from fedstride.common.errors import FedstrideError


class Keys:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.classes: dict[str, type] = {}
        """Those that the settings name, and that the command must be given."""
        flat = _flatten(given)
        if "local.epochs" in flat and "local.steps" in flat:  # or the later would replace the other
            raise FedstrideError("Set local.epochs or local.steps, not both.")
        self.settings = [f"{key}={_toml(self._named(key, flat[key]), key)}" for key in flat]

    def _named(self, key: str, value: Any) -> Any:
        """A class goes by a name, and a path is from the working directory, as usual in Python."""
        if key in ("task", "algorithm.name"):
            if isinstance(value, type):
                self.classes[value.__name__] = value
                return f"{carried.__name__}:{value.__name__}"
            if isinstance(value, str) and ".py:" in value:
                return _absolute(value)
        if key == "workers.data" and isinstance(value, (list, tuple)):
            return list(map(_absolute, value))
        return value


def _flatten(given: Mapping[str, Any]) -> dict[str, Any]:
    """Key by key, so that the rest of a table in the job file stands."""
    flat: dict[str, Any] = {}
    for key, value in given.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{name}": each for name, each in value.items()}
        else:
            flat["algorithm.name" if key == "algorithm" else key] = value
    return flat


def _absolute(value: object) -> object:
    return Path(value).expanduser().absolute() if isinstance(value, (str, os.PathLike)) else value


def _toml(value: object, key: str) -> str:
    if hasattr(value, "tolist"):  # numpy's and torch's numbers
        value = value.tolist()
    match value:
        case bool() | int() | float():
            return str(value).lower()
        case str() | os.PathLike():
            return json.dumps(os.fspath(value), ensure_ascii=False).replace("\x7f", r"\u007f")
        case list() | tuple():
            return f"[{', '.join(_toml(each, key) for each in value)}]"
        case Mapping() if all(isinstance(name, str) for name in value):
            pairs = (f"{_toml(name, key)} = {_toml(each, key)}" for name, each in value.items())
            return f"{{{', '.join(pairs)}}}"
    raise FedstrideError(
        f"{key} cannot hold {value!r:.60}. A job holds text, numbers, True or False, and lists "
        "and dicts of them, with text for keys. Leave a key out for its default."
    )
