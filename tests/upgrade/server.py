"""Forks processes of the released fedstride, whose source is the working directory.

It answers each line of JSON with one: a request to start a command with its process's id, and an
id with that process's exit status, or null while it runs.
"""

import importlib
import json
import os
import runpy
import signal
import sys
import traceback
from pathlib import Path

PRELOADED = [
    "torch._dynamo",
    "dp_accounting",
    "fedstride.cli",
    "fedstride.local",
    "fedstride.coordinator.service",
    "fedstride.simulator.simulation",
    "fedstride.worker.private_training",
]


def serve():
    sys.path[0] = str(Path.cwd())
    for name in PRELOADED:
        importlib.import_module(name)
    for name, module in sys.modules.items():
        assert name.split(".")[0] != "fedstride" or module.__file__.startswith(sys.path[0]), name
    for line in sys.stdin:
        if isinstance(request := json.loads(line), int):
            ended, status = os.waitpid(request, os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if ended else None
        elif not (answer := os.fork()):
            os._exit(status_of(request))
        print(json.dumps(answer), flush=True)


def status_of(request):
    try:
        return run(**request) or 0
    except SystemExit as end:
        return end.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()


def run(arguments, folder, log, stop, environment):
    os.setsid()
    os.chdir(folder)
    os.environ.update(environment)
    for stream, suffix in ((sys.stdout, ".out"), (sys.stderr, ".err")):
        os.dup2(os.open(log + suffix, os.O_WRONLY | os.O_APPEND), stream.fileno())
    if stop:
        die_before(*stop)
    if arguments[0] == "script":
        runpy.run_path(arguments[1], run_name="__main__")
    else:
        sys.modules["fedstride.cli"].main(arguments)


def die_before(method, number):
    """SIGKILL before a method of the store is first given the progress of this round."""
    store = sys.modules["fedstride.coordinator.store"].RunStore
    original = getattr(store, method)

    def fatal(self, progress, *rest):
        if progress.head.round == number:
            os.killpg(0, signal.SIGKILL)
        original(self, progress, *rest)

    setattr(store, method, fatal)


if __name__ == "__main__":
    serve()
