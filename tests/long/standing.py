"""A standing federation for the long runs, and its processes as /proc shows them."""

import json
from contextlib import suppress
from pathlib import Path

import fedstride
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.standing.queue import Queue
from tests.support.federation import Federation


def children(pid):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent = path.read_text().rpartition(") ")[2].split()[:2]
            if int(parent) == pid and state != "Z":
                found.append(int(path.parent.name))
    return found


class Standing(Federation):
    def __init__(self, folder, task, count):
        super().__init__(folder)
        self.task, self.sites = task, [f"site-{index}" for index in range(count)]
        self.queue = Queue.create(CoordinatorFolder(self.state))
        (folder / "job").mkdir()
        (folder / "job/job.toml").write_text(f"task = {json.dumps(task)}")

    def serve(self, *arguments):
        where = "--listen", f"127.0.0.1:{self.port}", "--advertise", self.advertised
        return self.admin("serve", *where, *arguments)

    def site(self, name):
        return self.worker(name, "--stay")

    def submit(self, name, **keys):
        fedstride.submit(self.folder / "job/job.toml", self.state, name, **keys)

    def jobs(self, *states):
        self.queue.refresh()
        return [job for job in self.queue.jobs if job.state in states]

    def audit(self, site):
        return json.loads(self.command("audit", "--json", "--state", site).succeeds().stdout)
