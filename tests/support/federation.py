"""A federation on loopback, driven through the commands that users type."""

import hashlib
import itertools
import json
import os
import socket
from contextlib import suppress
from pathlib import Path

from safetensors.torch import load_file

from fedstride.common.transport.address import parse_endpoint
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.membership.invitations import invite
from fedstride.coordinator.status import read_status
from tests.support.processes import Process, wait_for

TASKS = Path(__file__).with_name("tasks.py")
_PORTS = itertools.count(os.getpid() * 97)  # apart from any other test run on this host


def free_port():
    """Below the ephemeral range, so that no connection takes it while a coordinator is down."""
    first = 20_000 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw9")[2:])
    while True:
        port = first + next(_PORTS) % 1000
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Federation:
    process, tasks = Process, TASKS

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.folder, self.state = folder, folder / "state"
        self.port = free_port()
        self.advertised = f"127.0.0.1:{self.port}"
        self.processes = []

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        for process in self.processes:
            process.clean_up()
        unreached = [name for process in self.processes for name in process.unreached]
        assert error or not unreached, f"planted, and never reached: {', '.join(unreached)}"

    def job(self, task, rounds, count, *, seed=0, **sections):
        """Unless told otherwise, a round needs every worker chosen."""
        self.task, self.count = f"{self.tasks}:{task}", count
        workers = sections.pop("workers", {})
        workers = {"count": count, "quorum": workers.get("per_round", count)} | workers
        lines = [f"task = {json.dumps(self.task)}", f"rounds = {rounds}", f"seed = {seed}"]
        for section, keys in {"workers": workers, **sections}.items():
            lines += [
                f"{section}.{key} = {json.dumps(value)}"
                for key, value in keys.items()
                if value is not None
            ]
        (self.folder / "job.toml").write_text("\n".join(lines))
        return self

    def standard_job(self, **workers):
        """Its model is three chunks long."""
        return self.job("Held", 4, 2, options={"ballast": 600_000}, workers={"lease": 3} | workers)

    def command(self, *arguments, **options):
        log = self.folder / f"{len(self.processes)}-{arguments[0]}"
        self.processes.append(self.process(arguments, self.folder, log, **options))
        return self.processes[-1]

    def admin(self, *arguments):
        return self.command(*arguments, "--state", self.state)

    def run(self, *arguments, **options):
        return self.command("run", "job.toml", "--state", self.state, *arguments, **options)

    def simulate(self, *arguments, **options):
        return self.command("simulate", "job.toml", "--state", self.state, *arguments, **options)

    def coordinator(self, *arguments, **options):
        where = ["--listen", f"127.0.0.1:{self.port}", "--advertise", self.advertised]
        return self.command(
            "coordinator", "job.toml", "--state", self.state, *where, *arguments, **options
        )

    def invite(self, name, hours=1):
        line = invite(CoordinatorFolder(self.state), name, parse_endpoint(self.advertised), hours)
        (self.folder / f"{name}.invite").write_text(line)
        return line

    def worker(self, name, *arguments, task=None, **options):
        if not (self.folder / f"{name}.invite").exists():
            self.invite(name)
        task = f"{self.tasks}:{task}" if task else self.task
        identity = ["--state", name, "--invite", f"{name}.invite"]
        return self.command("worker", "--task", task, *identity, *arguments, **options)

    def workers(self, count=None):
        return [self.worker(f"site-{index}") for index in range(count or self.count)]

    def lines(self):
        path = self.state / "metrics.jsonl"
        text = path.read_text() if path.exists() else ""
        return [json.loads(line) for line in text.splitlines(True) if line.endswith("\n")]

    def status(self):
        return read_status(CoordinatorFolder(self.state))

    def states(self):
        return {worker.name: worker.state for worker in self.status().workers}

    def model(self):
        return load_file(self.state / "model.safetensors")

    def digest(self):
        return hashlib.sha256((self.state / "model.safetensors").read_bytes()).hexdigest()

    def outcome(self):
        """All that must not depend on faults."""
        varying = {"seconds": None, "bytes_up": None, "bytes_down": None}
        return self.digest(), [line | varying for line in self.lines()]

    def trainings(self, site):
        """How many rounds a `Held` task has begun to train there."""
        tally = self.folder / f"trainings-{site}"
        return len(tally.read_text()) if tally.exists() else 0

    def until(self, condition, timeout=60):
        return wait_for(condition, timeout, self._logs)

    def hold(self, site, round_=None):
        """Makes a `Held` task train forever at this site, until the returned file is removed."""
        path = self.folder / (f"hold-{site}" + f"-{round_}" * bool(round_))
        path.touch()
        return path

    def until_held(self, hold):
        self.until(hold.read_text)

    def _logs(self):
        return "\n".join(process.stderr[-1500:] for process in self.processes[-8:])
