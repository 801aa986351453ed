"""Faults to plant in a process as it starts, so that the product needs no hooks for tests.

A process notes each fault that it reaches, and its `Federation` fails the test over any other.
"""

import importlib
import inspect
import os
import resource
import signal
import time
from collections.abc import Callable
from functools import partial, reduce, wraps
from pathlib import Path
from typing import NamedTuple


class Fault(NamedTuple):
    """`plant` runs in the new process. It is given what to call when the fault is reached."""

    name: str
    plant: Callable


class Point(NamedTuple):
    """Just "before" or "after" a call of `function`. `is_due` is asked as the call begins."""

    side: str
    function: Callable
    is_due: Callable = lambda call: True


class Call:
    """A call in progress: its arguments, and the variables of those that led to it."""

    def __init__(self, arguments):
        self.arguments = arguments

    def nearest(self, *types):
        """The first value of such a type, from the arguments outwards. None if there is none."""
        for values in (self.arguments, *(frame.f_locals.values() for frame in _frames())):
            for value in values:
                if isinstance(value, types):
                    return value
        return None

    def is_within(self, function):
        return any(frame.f_code is function.__code__ for frame in _frames())


def die(point, *details):
    """SIGKILL at one of `points`, as in `die(points.before_commit, 3)`."""
    return _at(point, details, _kill)


def pause(point, *details, hold):
    """Wait there for as long as the file `hold` exists."""
    return _at(point, details, partial(_wait_while, hold))


def replace(function, substitute):
    return Fault(
        f"the substitute of {function.__qualname__}", partial(_replace, function, substitute)
    )


def override(module, constant, value):
    getattr(module, constant)  # so that one which has moved is not quietly made anew
    return partial(_override, module.__name__, constant, value)


def limit(which, most):
    return partial(resource.setrlimit, which, (most, most))


def both(*setups):
    return list(setups)


def plant(setup, record):
    """`setup` is a fault, a plain function, or a list of them. `record` is a file."""
    for each in _listed(setup):
        if isinstance(each, Fault):
            each.plant(partial(_note, Path(record).absolute(), each.name))
        else:
            each()


def unreached(setup, record):
    reached = record.read_text().splitlines() if record.exists() else []
    return [x.name for x in _listed(setup) if isinstance(x, Fault) and x.name not in reached]


def _at(point, details, act):
    name = " ".join(map(str, (point.__name__, *details)))
    return Fault(name, partial(_intercept, point, details, act))


def _listed(setup):
    return setup if isinstance(setup, list) else [setup] * bool(setup)


def _note(record, name):
    with record.open("a") as file:
        print(name, file=file)


def _frames():
    frame = inspect.currentframe()
    while frame := frame.f_back:
        yield frame


def _patch(function, substitute):
    *owners, name = function.__qualname__.split(".")
    owner = reduce(getattr, owners, importlib.import_module(function.__module__))
    setattr(owner, name, wraps(function)(substitute))


def _override(module, constant, value):
    setattr(importlib.import_module(module), constant, value)


def _replace(function, substitute, note):
    def noting(*arguments, **keywords):
        note()
        return substitute(*arguments, **keywords)

    _patch(function, noting)


def _intercept(point, details, act, note):
    side, function, is_due = point(*details)

    def intercepted(*arguments, **keywords):
        due = side if is_due(Call([*arguments, *keywords.values()])) else None
        if due == "before":
            note()
            act()
        result = function(*arguments, **keywords)
        if due == "after":
            note()
            act()
        return result

    _patch(function, intercepted)


def _kill():
    os.kill(os.getpid(), signal.SIGKILL)


def _wait_while(path):
    while path.exists():
        time.sleep(0.01)
