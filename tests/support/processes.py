"""Real fedstride processes, forked from a server that has imported torch so they start at once."""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from fedstride.cli import main
from tests.support import faults

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "fedstride",
        "torch._dynamo",
        "cryptography.hazmat.backends.openssl",
        "grpc._channel",
        "fedstride.common.job.reading",
        "fedstride.launch.local",
        "fedstride.coordinator.rpc.service",
        "fedstride.coordinator.run.task_host",
        "fedstride.simulator.simulation",
        "dp_accounting",
        "fedstride.worker.privacy.dp_sgd",
        "tests.support.points",
        __name__,
    ]
)


def wait_for(condition, timeout=60, context=lambda: ""):
    give_up = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < give_up, f"gave up waiting\n{context()}"
        time.sleep(0.01)
    return result


class Process:
    """`setup` runs first in the new process, to plant a fault there."""

    def __init__(self, arguments, folder, log, setup=None, environment=None):
        self._stdout, self._stderr = log.with_suffix(".out"), log.with_suffix(".err")
        self._stdout.touch()
        self._stderr.touch()
        arguments = [str(argument) for argument in arguments]
        self._setup, self._reached = setup, log.with_suffix(".reached")
        environment = {"FEDSTRIDE_THREADS": "1", "FEDSTRIDE_DEVICE": "cpu"} | (environment or {})
        self.pid = self._start(arguments, folder, log, environment)

    def _start(self, arguments, folder, log, environment):
        self._process = _CONTEXT.Process(
            target=_main, args=(arguments, folder, log, self._setup, environment)
        )
        self._process.start()
        return self._process.pid

    @property
    def stdout(self):
        return self._stdout.read_text()

    @property
    def stderr(self):
        return self._stderr.read_text()

    @property
    def status(self):
        return self._process.exitcode

    @property
    def unreached(self):
        return faults.unreached(self._setup, self._reached)

    def wait(self, timeout=90):
        wait_for(lambda: self.status is not None, timeout, lambda: self.stderr)
        return self.status

    def succeeds(self):
        assert self.wait() == 0, self.stderr
        return self

    def fails(self, *phrases, traceback=False):
        assert self.wait() == 1, self.stderr
        for phrase in phrases:
            assert phrase in self.stderr
        assert ("Traceback" in self.stderr) == traceback, self.stderr
        return self

    def says(self, phrase, times=1):
        wait_for(lambda: self.stderr.count(phrase) >= times, context=lambda: self.stderr)

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        if self.status is None:
            with suppress(ProcessLookupError):
                self.signal(signal.SIGKILL)
        self.wait()

    def group(self):
        """Every live process that this one is, or has started."""
        members = []
        for path in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                state, _, group = path.read_text().rpartition(") ")[2].split()[:3]
                if int(group) == self.pid and state != "Z":
                    members.append(int(path.parent.name))
        return members

    def clean_up(self):
        self.kill()
        if self.group():
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)


def _main(arguments, folder, log, setup, environment):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    os.chdir(folder)
    os.environ.update(environment)
    for stream, suffix in ((sys.stdout, ".out"), (sys.stderr, ".err")):
        os.dup2(os.open(log.with_suffix(suffix), os.O_WRONLY | os.O_APPEND), stream.fileno())
    faults.plant(setup, log.with_suffix(".reached"))
    main(arguments)
