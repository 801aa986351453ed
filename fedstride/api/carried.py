"""The caller's own classes, as members of this module in the interpreter that trains them.

A class from a notebook's cell has no file to import. It is pickled into a private temporary
folder, which only the caller's own children are told of, and which goes when the call ends.
"""

import linecache
import marshal
import os
import pickle
from pathlib import Path
from types import CodeType

import cloudpickle

from fedstride.api.process import FOLDER
from fedstride.common.errors import FedstrideError

_FILE = "classes.pickle"


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> object:
        if isinstance(value, CodeType):  # cloudpickle would drop its file's name from tracebacks
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def save_classes(classes: dict[str, type], folder: Path) -> None:
    # A traceback needs the text of cells, which IPython caches as files with no time of change.
    cells = {name: each for name, each in dict(linecache.cache).items() if each[1:2] == (None,)}
    with (folder / _FILE).open("wb") as file:
        try:
            _Pickler(file).dump((classes, cells))
        except (pickle.PicklingError, TypeError, ValueError, RuntimeError) as error:
            raise FedstrideError(
                f"{' and '.join(classes)} cannot be handed to another process: {error}. Create "
                "that object inside one of its methods, not as a global or a class attribute."
            ) from error


def _load_classes(folder: Path) -> dict[str, type]:
    with (folder / _FILE).open("rb") as file:
        classes, cells = pickle.load(file)
    linecache.cache.update(cells)
    return dict(classes)


if FOLDER in os.environ:
    globals().update(_load_classes(Path(os.environ[FOLDER])))
