"""The worker archive, as an edge host gets it. Run by `make worker-binary-test`, as root.

Two network namespaces stand for the coordinator's host and the edge host.
"""

import json
import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from shutil import which

import pandas as pd
import pytest

from tests.long.standing import Standing, children
from tests.support.federation import free_port
from tests.support.middleboxes import HOST, NGINX, TINYPROXY, nginx, tinyproxy

ADDRESS = "192.0.2.1:7600"  # reserved for documentation, and routed only between the namespaces
PYTHON_FEDSTRIDE = [sys.executable, "-m", "fedstride"]
PATIENCE = 240  # seconds

pytestmark = pytest.mark.timeout(600)

SHAPES = """
import numpy as np
import torch


class Squares(torch.utils.data.Dataset):
    def __init__(self, seed):
        self.images = np.random.default_rng(seed).normal(size=(32, 1, 6, 6)).astype("float32")

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return torch.from_numpy(self.images[index]), int(self.images[index].mean() > 0)
"""

TASK = """
import bz2, concurrent.futures, csv, ctypes, decimal, gzip, hashlib, json, logging.handlers, lzma
import pickle, sqlite3, ssl, statistics, sys, tarfile, urllib.request, uuid, xml.etree.ElementTree
import zipfile, zoneinfo
from pathlib import Path

import numpy.fft, numpy.linalg, numpy.polynomial
import safetensors.torch
import torch
from torch import nn

import fedstride
from shapes import Squares


class Ordinary(fedstride.Task):
    def model(self):
        return nn.Sequential(
            nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(2),
            nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), nn.Flatten(), nn.Linear(64, 2),
        )

    def optimizer(self, parameters, lr):
        return torch.optim.AdamW(parameters, lr)

    def train_data(self, site):
        (site.data / "maps").write_text(Path("/proc/self/maps").read_text())
        (site.data / "path").write_text(json.dumps(sys.path))
        return torch.utils.data.DataLoader(
            Squares(site.index), batch_size=8, shuffle=True, num_workers=2,
            multiprocessing_context=["fork", "spawn"][site.index],
        )
"""

TABLE_JOB = """
task = "fedstride.table:Table"
rounds = 2
workers.count = 2
local = { steps = 20, lr = 0.01 }
algorithm.name = "fedprox"  # found by name, so no analysis of imports sees it

[options]
label = "ill"
columns.ill.categories = ["no", "yes"]
columns.city.categories = ["Genève", "Zürich"]
columns.dose.range = [0, 2]
columns.seen.dates = ["2024-01-01", "2025-01-01"]
"""


def run(*command):
    subprocess.run([str(word) for word in command], check=True)


@contextmanager
def started(namespace, command, log, environment=None):
    with log.open("w") as file:
        process = subprocess.Popen(
            [which("ip"), "netns", "exec", namespace, *map(str, command)],
            cwd=log.parent,
            env=environment,
            stdout=file,
            stderr=file,
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(log.name, log.read_text(), sep="\n")  # shown if the test failed


@pytest.fixture(scope="module")
def hosts():
    assert os.geteuid() == 0, "making network namespaces takes root"
    hub, edge = (f"fedstride-{role}-{secrets.token_hex(4)}" for role in ("hub", "edge"))
    with ExitStack() as stack:
        for name in (hub, edge):
            run("ip", "netns", "add", name)
            stack.callback(run, "ip", "netns", "delete", name)
        run("ip", "-n", hub, "link", "add", "wire", "type", "veth", "peer", "wire", "netns", edge)
        for number, name in enumerate((hub, edge), 1):
            run("ip", "-n", name, "address", "add", f"192.0.2.{number}/24", "dev", "wire")
            run("ip", "-n", name, "link", "set", "wire", "up")
            run("ip", "-n", name, "link", "set", "lo", "up")
        yield hub, edge


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("opt")
    run("tar", "-xf", os.environ["WORKER_ARCHIVE"], "-C", folder)
    return folder / "fedstride-worker"


@pytest.fixture
def worker(hosts, bundle, tmp_path):
    def start(name, task, *options, program=(bundle / "fedstride",), folder=tmp_path):
        command = [*program, "worker", "--task", task, "--state", name, "--threads", 1, *options]
        return started(hosts[1], command, folder / f"{name}.log", environment={})

    return start


def coordinator(hosts, folder, task, sites):
    (folder / "job.toml").write_text(f'task = "{task}"\nrounds = 2\nworkers.count = {len(sites)}\n')
    for name in sites:
        invite = ["invite", name, "--advertise", ADDRESS, "--out", folder / f"{name}.invitation"]
        run(*PYTHON_FEDSTRIDE, *invite, "--state", folder / "hub")
    command = [*PYTHON_FEDSTRIDE, "coordinator", "job.toml", "--state", "hub", "--listen", ADDRESS]
    return started(hosts[0], command, folder / "hub.log")


def test_the_download_is_under_200_mb():
    assert Path(os.environ["WORKER_ARCHIVE"]).stat().st_size < 200e6


def test_it_trains_an_ordinary_task_as_python_does(hosts, bundle, worker, tmp_path):
    models = {}
    for kind, program in {"binary": [bundle / "fedstride"], "python": PYTHON_FEDSTRIDE}.items():
        folder = tmp_path / kind
        folder.mkdir()
        (folder / "task.py").write_text(TASK)
        (folder / "shapes.py").write_text(SHAPES)
        sites = ["forks", "spawns"]
        with ExitStack() as stack:
            hub = stack.enter_context(coordinator(hosts, folder, "task.py:Ordinary", sites))
            workers = []
            for name in sites:
                (folder / f"{name}-data").mkdir()
                options = "--invite", f"{name}.invitation", "--data", f"{name}-data"
                starting = worker(
                    name, "task.py:Ordinary", *options, program=program, folder=folder
                )
                workers.append(stack.enter_context(starting))
            for process in (*workers, hub):
                assert process.wait(PATIENCE) == 0
        lines = (folder / "hub/metrics.jsonl").read_text().splitlines()
        assert [sorted(json.loads(line)["workers"]) for line in lines] == [sites] * 2
        models[kind] = (folder / "hub/model.safetensors").read_bytes()
    assert models["binary"] == models["python"]

    # This host has a Python, so show that the binary took nothing from it: only the C library.
    seen = tmp_path / "binary/forks-data"
    for entry in json.loads((seen / "path").read_text()):
        assert Path(entry).is_relative_to(bundle) or Path(entry) == seen.parent
    mapped = {Path(line.split()[-1]) for line in (seen / "maps").read_text().splitlines()}
    libraries = {path for path in mapped if ".so" in path.name}
    assert any(path.name.startswith("libpython") for path in libraries)
    borrowed = {path.name for path in libraries if not path.is_relative_to(bundle)}
    glibc = ("ld-", "libc.", "libdl.", "libm.", "libnss_", "libpthread.", "librt.", "libutil.")
    assert not [name for name in borrowed if not name.startswith(glibc)]


def test_it_trains_on_csv_and_xlsx_tables(bundle, fed):
    cities = ["Zürich", "Genève"] * 50
    table = pd.DataFrame({"city": cities, "dose": 1.5, "seen": "31.01.2024", "ill": [0, 1] * 50})
    table.to_csv(fed.folder / "a.csv", index=False, sep=";", decimal=",", encoding="cp1252")
    table.to_excel(fed.folder / "b.xlsx", index=False)
    (fed.folder / "job.toml").write_text(TABLE_JOB)
    hub, workers = fed.coordinator(), []
    with ExitStack() as stack:
        for name, file in {"a": "a.csv", "b": "b.xlsx"}.items():
            fed.invite(name)
            command = [bundle / "fedstride", "worker", "--task", "fedstride.table:Table"]
            command += ["--state", name, "--invite", f"{name}.invite", "--data", file]
            workers.append(subprocess.Popen(command, cwd=fed.folder, env={}))
            stack.callback(workers[-1].kill)
        assert [process.wait(PATIENCE) for process in workers] == [0, 0]
    hub.succeeds()
    last = fed.lines()[-1]
    assert (sorted(last["workers"]), last["test"]["accuracy"]) == (["a", "b"], 1)


@pytest.mark.skipif(not (NGINX and TINYPROXY), reason="needs nginx and tinyproxy")
def test_it_checks_its_site_and_trains_through_a_proxy_and_an_ingress(bundle, fed):
    tunnel, ingress, task = free_port(), free_port(), "fedstride.tasks.digits:Digits"
    (fed.folder / "job.toml").write_text(f'task = "{task}"\nrounds = 1\nworkers.count = 1')
    fed.advertised = f"wss://{HOST}:{ingress}/fedstride"
    hub = fed.coordinator("--websocket", f"127.0.0.1:{tunnel}")
    hub.says("listening")
    fed.invite("a")
    with (
        nginx(fed.folder, ingress, tunnel) as certificate,
        tinyproxy(fed.folder, free_port(), [ingress]) as proxy,
    ):
        options = "--task", task, "--state", "a", "--invite", "a.invite"
        for name in ("check", "worker"):
            subprocess.run(
                [bundle / "fedstride", name, *options],
                cwd=fed.folder,
                env={"HTTPS_PROXY": proxy, "SSL_CERT_FILE": certificate},
                check=True,
                timeout=PATIENCE,
            )
    hub.succeeds()


def test_it_stays_asks_its_owner_and_outlives_a_killed_job(bundle, tmp_path):
    def site(*arguments):
        command = [bundle / "fedstride", *arguments, "--state", "a"]
        return subprocess.check_output(command, cwd=tmp_path, env={}, text=True, timeout=PATIENCE)

    def decide(decision):
        (request,) = hub.until(lambda: json.loads(site("pending", "--json")), PATIENCE)
        assert request["files"] == ["task/task.py", "task/shapes.py"]
        assert "task.py" in site("pending")
        site(decision, request["digest"])

    with Standing(tmp_path, "task.py:Ordinary", 1) as hub, ExitStack() as stack:
        (tmp_path / "job/task.py").write_text(TASK)
        (tmp_path / "job/shapes.py").write_text(SHAPES)
        (tmp_path / "data").mkdir()
        hub.serve(), hub.invite("a")
        command = [bundle / "fedstride", "worker", "--stay", "--ask", "--data", "data"]
        command += ["--state", "a", "--invite", "a.invite", "--threads", "1"]
        worker = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env={}))
        stack.callback(worker.kill)
        hub.until((tmp_path / "a/identity.json").exists, PATIENCE)

        hub.submit("first", rounds=8, workers={"count": 1})
        decide("approve")
        hub.until((tmp_path / "data/path").exists, PATIENCE)
        (job_process,) = children(worker.pid)
        os.kill(job_process, signal.SIGKILL)
        hub.until(lambda: hub.jobs("done"), PATIENCE)

        hub.submit("second", rounds=1, workers={"count": 1})
        decide("reject")
        (second,) = hub.until(lambda: hub.jobs("failed"), PATIENCE)
        assert "rejected the job" in second.error and worker.poll() is None
        findings = json.loads(site("audit", "--json"))
        assert findings["intact"] and findings["jobs"][0]["outcome"] == "done"
        assert site("key") == hub.command("key", "--state", "a").succeeds().stdout


def test_a_missing_import_is_named_plainly(worker, tmp_path):
    (tmp_path / "task.py").write_text("import pytest\n")  # which this host's Python does have
    with worker("site", "task.py:Any") as process:
        assert process.wait(PATIENCE) == 1
    (line,) = (tmp_path / "site.log").read_text().splitlines()
    assert line.startswith("error: The task imports pytest, which this worker binary lacks.")


def test_it_exits_as_the_systemd_unit_expects(hosts, worker, tmp_path):
    task, log = "fedstride.tasks.digits:Digits", tmp_path / "site.log"
    with (
        coordinator(hosts, tmp_path, task, ["site"]) as hub,
        worker("site", task, "--stay", "--invite", "site.invitation") as process,
    ):
        give_up = time.monotonic() + PATIENCE
        while "waiting for the next job" not in log.read_text():
            assert process.poll() is None and time.monotonic() < give_up
            time.sleep(0.1)
        assert hub.wait(PATIENCE) == 0
        process.send_signal(signal.SIGTERM)
        assert process.wait(PATIENCE) == 143

    run(*PYTHON_FEDSTRIDE, "revoke", "site", "--state", tmp_path / "hub")
    (tmp_path / "site.invitation").write_text("none")  # the unit's placeholder
    again = [*PYTHON_FEDSTRIDE, "coordinator", "job.toml", "--state", "hub", "--listen", ADDRESS]
    with (
        started(hosts[0], [*again, "--set", "rounds=3"], tmp_path / "hub.log"),
        worker("site", task, "--stay", "--invite", "site.invitation") as process,
    ):
        assert process.wait(PATIENCE) == 1
    assert "Refused" in log.read_text()
