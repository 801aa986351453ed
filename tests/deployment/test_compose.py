"""docker-compose.yml, against whatever engine `docker` reaches. Run by `make compose-test`."""

import json
import os
import secrets
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SITES = ["site-1", "site-2", "site-3", "site-4"]
SERVICES = ["invite", "coordinator", *SITES]
PATIENCE = 300  # seconds

pytestmark = pytest.mark.timeout(1800)

# `docker kill` counts as a stop by hand, which no restart policy undoes. This is a crash instead:
# it kills the one child of the container's init.
CRASH = """
import os, pathlib
for status in pathlib.Path("/proc").glob("[0-9]*/status"):
    if "\\nPPid:\\t1\\n" in status.read_text():
        os.kill(int(status.parent.name), 9)
"""

OWN_TASK = """
import torch
from torch.utils.data import DataLoader, TensorDataset

import fedstride


class Line(fedstride.Task):
    def model(self):
        return torch.nn.Linear(1, 2)

    def train_data(self, site):
        (file,) = site.data.iterdir()
        assert file.stem == site.name
        points = torch.tensor([[float(word)] for word in file.read_text().split()])
        return DataLoader(TensorDataset(points, (points[:, 0] > 0).long()), num_workers=1)
"""


def docker(*arguments, environment=None, check=True):
    command = ["docker", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert not (check and done.returncode), f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def until(condition, what):
    give_up = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < give_up, f"gave up waiting for {what}"
        time.sleep(0.2)


class Project:
    """A compose project with volumes of its own."""

    def __init__(self, folder, *more_files, **variables):
        self.name, self.folder = f"fedstride-test-{secrets.token_hex(4)}", folder
        self.files = [f"--file={file}" for file in ("docker-compose.yml", *more_files)]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("FEDSTRIDE_")}
        self.environment = inherited | variables

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        print(self.compose("logs", "--tail=20", check=False))  # shown if the test failed
        self.compose("down", "--volumes", "--timeout=1")

    def compose(self, *arguments, settings="", check=True):
        return docker(
            *("compose", "--project-name", self.name, *self.files, *arguments),
            environment=self.environment | {"FEDSTRIDE_SET": settings},
            check=check,
        )

    def inspect(self, service):
        container = self.compose("ps", "--all", "--quiet", service).strip()
        return json.loads(docker("inspect", container))[0]

    def exit_codes(self):
        states = {service: self.inspect(service)["State"] for service in SERVICES}
        assert {state["Status"] for state in states.values()} == {"exited"}
        return {service: state["ExitCode"] for service, state in states.items()}

    def result(self, name):
        copy = self.folder / f"{self.name}-{name}"
        self.compose("cp", f"coordinator:/state/{name}", copy)
        return copy.read_bytes()

    def metrics(self):
        return [json.loads(line) for line in self.result("metrics.jsonl").splitlines()]

    def finished_rounds(self):
        """0 while the coordinator's container is down."""
        status = self.compose(
            "exec", "-T", "coordinator", "fedstride", "status", "--json", check=False
        )
        return json.loads(status)["round"] if status.startswith("{") else 0

    def await_progress(self):
        until(self.finished_rounds, "a round to finish")
        # The count may lag by a snapshot, and one round may close on updates that were sent before.
        target = self.finished_rounds() + 10
        until(lambda: self.finished_rounds() >= target, f"round {target}")

    def crash(self, service):
        before = self.inspect(service)["RestartCount"]
        self.compose("exec", "-T", service, "python", "-c", CRASH, check=False)
        until(lambda: self.inspect(service)["RestartCount"] > before, f"{service} to come back")


@pytest.fixture(scope="module", autouse=True)
def image():
    docker("compose", "build")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("demo")) as project:
        project.compose("up")
        yield project


def test_the_demo_trains_to_the_end(demo):
    assert demo.exit_codes() == dict.fromkeys(SERVICES, 0)
    assert [demo.inspect(service)["RestartCount"] for service in SERVICES] == [0] * 6
    lines = demo.metrics()
    assert [line["round"] for line in lines] == list(range(1, 41))
    assert all(sorted(line["workers"]) == SITES for line in lines)
    assert lines[-1]["holdout"]["accuracy"] > 0.9


def test_a_worker_shares_no_volume_but_its_invitation(demo):
    mounts = {service: demo.inspect(service)["Mounts"] for service in SERVICES}
    for site in SITES:
        shared = {
            (mount["Destination"], mount["RW"], other)
            for mount in mounts[site]
            for other in set(SERVICES) - {site}
            if mount["Source"] in [theirs["Source"] for theirs in mounts[other]]
        }
        assert shared == {("/invitation", False, "invite")}


def test_the_image_runs_a_cpu_torch_and_not_as_root(demo):
    probe = "import os, torch; print(os.getuid(), torch.version.cuda)"
    printed = demo.compose("run", "--rm", "--no-deps", "--entrypoint=python", "site-1", "-c", probe)
    assert printed.split() == ["10001", "None"]


def test_up_after_the_end_changes_nothing(tmp_path):
    with Project(tmp_path) as project:
        project.compose("up", settings="rounds=2")
        before = project.result("model.safetensors"), project.metrics()
        project.compose("up", settings="rounds=2")
        assert project.exit_codes() == dict.fromkeys(SERVICES, 0)
        assert (project.result("model.safetensors"), project.metrics()) == before


def test_crashes_kills_and_down_leave_the_same_model(tmp_path):
    endless = "rounds=1000000"  # so that each blow lands mid-run, however fast the host is
    with Project(tmp_path) as disturbed:
        disturbed.compose("up", "--detach", settings=endless)
        until(
            lambda: disturbed.inspect("coordinator")["State"]["Health"]["Status"] == "healthy",
            "the health check",
        )
        disturbed.await_progress()
        for service in ("site-2", "coordinator"):
            disturbed.crash(service)
            disturbed.await_progress()  # the quorum is all four

        disturbed.compose("kill", "site-3")
        disturbed.compose("up", "--detach", settings=endless)
        disturbed.await_progress()

        disturbed.compose("down")
        status = disturbed.compose("run", "--rm", "--no-deps", "coordinator", "status", "--json")
        reached = json.loads(status)["round"]
        rounds = reached + 10
        disturbed.compose("up", settings=f"rounds={rounds}")
        assert f"resuming after round {reached}" in disturbed.compose("logs", "coordinator")
        assert disturbed.exit_codes() == dict.fromkeys(SERVICES, 0)
        assert [line["round"] for line in disturbed.metrics()] == list(range(1, rounds + 1))
        model = disturbed.result("model.safetensors")

    with Project(tmp_path) as undisturbed:
        undisturbed.compose("up", settings=f"rounds={rounds}")
        assert undisturbed.result("model.safetensors") == model


def test_own_task_and_data_and_a_site_revoked_until_it_is_invited(tmp_path):
    job, data = tmp_path / "job", tmp_path / "data"
    texts = {
        job / "line.py": OWN_TASK,
        job / "job.toml": 'task = "line.py:Line"\nrounds = 2\n[workers]\ncount = 4\nquorum = 4\n',
        **{data / site / f"{site}.txt": "-2 -1 1 2" for site in SITES},
    }
    for path, text in texts.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.parent.chmod(0o755)
        path.chmod(0o644)
    variables = {"JOB_DIR": str(job), "DATA_DIR": str(data), "FEDSTRIDE_TASK": "line.py:Line"}

    with Project(tmp_path, "deploy/compose/own-task.yml", **variables) as project:
        project.compose("up")
        assert project.exit_codes() == dict.fromkeys(SERVICES, 0)

        # The quorum needs site-4, so the coordinator stays up to refuse it.
        project.compose("run", "--rm", "--no-deps", "coordinator", "revoke", "site-4")
        project.compose("up", "--detach", settings="rounds=3")
        until(lambda: "Refused" in project.compose("logs", "site-4"), "site-4 to be refused")
        until(lambda: project.inspect("site-4")["State"]["Status"] == "exited", "site-4 to give up")
        assert project.inspect("site-4")["State"]["ExitCode"] == 1
        assert project.finished_rounds() == 2

        project.compose(
            *("run", "--rm", "--entrypoint=fedstride", "invite"),
            *("invite", "site-4", "--out", "/invitations/site-4/invitation"),
        )
        project.compose("up", settings="rounds=3")
        assert project.exit_codes() == dict.fromkeys(SERVICES, 0)
        assert [sorted(line["workers"]) for line in project.metrics()] == [SITES] * 3
