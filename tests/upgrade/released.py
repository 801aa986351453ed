"""The released fedstride, taken from git's history, and federations that begin under it."""

import json
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.support.faults import both
from tests.support.federation import Federation
from tests.support.processes import Process

COMMIT = "b89b680"
HERE = Path(__file__).parent


def before_commit(number):
    """The round's updates are spooled and paid for, and its sum is opened or noised."""
    return "commit", number


def before_metrics(number):
    """run.json names the round, and alone holds the latest lines of metrics."""
    return "_complete_metrics", number


class Release:
    def __init__(self, source):
        archive = subprocess.run(
            ["git", "archive", COMMIT], cwd=HERE.parents[1], capture_output=True
        )
        if archive.returncode:
            pytest.fail(
                f"These tests need commit {COMMIT}, and so a full clone: run `git fetch "
                f"--unshallow`. {archive.stderr.decode()}",
                pytrace=False,
            )
        subprocess.run(["tar", "-x"], cwd=source, input=archive.stdout, check=True)
        self.source = source
        self.server = subprocess.Popen(
            [sys.executable, HERE / "server.py"],
            cwd=source,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, request):
        print(json.dumps(request, default=str), file=self.server.stdin, flush=True)
        return json.loads(self.server.stdout.readline())


class ReleasedProcess(Process):
    def __init__(self, release, *arguments, stop=None, **options):
        self._release, self._stop, self._status = release, stop, None
        super().__init__(*arguments, **options)

    def _start(self, arguments, folder, log, environment):
        where = {"folder": folder, "log": log, "environment": environment}
        return self._release.ask({"arguments": arguments, "stop": self._stop} | where)

    @property
    def status(self):
        if self._status is None:
            self._status = self._release.ask(self.pid)
        return self._status


class Upgrading(Federation):
    """Its commands are those of the release, until `upgrade`."""

    def __init__(self, folder, release):
        super().__init__(folder)
        self.process, self.is_upgraded = partial(ReleasedProcess, release), False
        self.release, self.tasks = release, release.source / "tests/support/tasks.py"

    def invite(self, name):
        where = ["--advertise", self.advertised, "--out", f"{name}.invite"]
        self.admin("invite", name, *where).succeeds()

    def script(self, path, name="site-0", setups=()):
        """A user's own program, which must end with `sys.exit`."""
        site = {"FEDSTRIDE_STATE": name}
        if not self.is_upgraded:
            site["FEDSTRIDE_INVITE"] = f"{name}.invite"
            return self.command("script", path, environment=site)
        setup = both(*setups, partial(runpy.run_path, str(path), run_name="__main__"))
        return self.command("script", setup=setup, environment=site)

    def upgrade(self):
        """Kills all that runs. The invitations go, so a site has only its identity to go by."""
        for process in self.processes:
            process.clean_up()
            self.until(lambda: not process.group())  # noqa: B023
        for invitation in self.folder.glob("*.invite"):
            invitation.unlink()
        self.process, self.is_upgraded = Process, True

    def rejoining(self, name, **options):
        return self.command("worker", "--task", self.task, "--state", name, **options)
