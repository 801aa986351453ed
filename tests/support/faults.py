"""Faults to plant in a process as it starts, so that the product needs no hooks for tests."""

import importlib
import os
import resource
import signal
from functools import partial, reduce


def die(when, target, call=1):
    """SIGKILL just "before" or "after" a call of `module:attribute`."""
    return partial(_die, when, target, call)


def replace(target, value):
    return partial(_replace, target, value)


def limit(which, most):
    return partial(resource.setrlimit, which, (most, most))


def both(*faults):
    return partial(_all, faults)


def _all(faults):
    for fault in faults:
        fault()


def _locate(target):
    module, _, path = target.partition(":")
    *owners, name = path.split(".")
    return reduce(getattr, owners, importlib.import_module(f"fedstride.{module}")), name


def _replace(target, value):
    setattr(*_locate(target), value)


def _die(when, target, call):
    owner, name = _locate(target)
    original, calls = getattr(owner, name), []

    def fatal(*arguments, **keywords):
        calls.append(None)
        is_due = len(calls) == call
        if is_due and when == "before":
            os.kill(os.getpid(), signal.SIGKILL)
        result = original(*arguments, **keywords)
        if is_due:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, name, fatal)
