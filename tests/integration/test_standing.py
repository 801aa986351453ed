"""A coordinator and workers that stay up, through good jobs, faulty ones and kills."""

import json
import shutil

import pytest
from safetensors.torch import load_file

import fedstride
from tests.integration.test_monitor_exports import scrape
from tests.support.federation import Federation, free_port

TASK = '''
"""Each site pulls w to its index plus SHIFT, in one step."""
import ctypes, os, pathlib, time
import torch
import fedstride
from shift import SHIFT

pathlib.Path(os.environ.get("IMPORTS", os.devnull)).write_text("imported")


class Pull(fedstride.Task):
    def __init__(self, fault=""):
        self.fault = fault

    def model(self):
        if self.fault == "coordinator":
            ctypes.string_at(0)
        return torch.nn.ParameterDict({"w": torch.zeros(1)})

    def train_data(self, site):
        if self.fault in ("raise", site.name):
            raise ValueError("Ada Lovelace")
        if self.fault == "segfault":
            ctypes.string_at(0)
        return torch.utils.data.TensorDataset(torch.tensor([site.index + SHIFT]))

    def loss(self, model, batch):
        while self.fault.startswith("/") and os.path.exists(self.fault):
            time.sleep(0.02)
        return (model["w"] - batch[0]).square().mean() / 2
'''
JOB = """task = "task.py:Pull"
rounds = 2
algorithm.name = "fedavg"
local.lr = 1
workers = {count = 2, quorum = 2, lease = 1}
"""


def write_task(folder, shift):
    folder.mkdir(exist_ok=True)
    (folder / "task.py").write_text(TASK)
    (folder / "shift.py").write_text(f"SHIFT = {shift}")


class Standing(Federation):
    def start(self):
        write_task(self.folder / "job", 1.0)
        write_task(self.folder / "site", 1.0)
        (self.folder / "job/job.toml").write_text(JOB)
        return self.serve()

    def serve(self):
        self.metrics_port = free_port()
        metrics = f"--prometheus=127.0.0.1:{self.metrics_port}"
        self.server = self.admin("serve", "--listen", f"127.0.0.1:{self.port}", metrics)
        self.server.says("listening on")
        return self

    def site(self, name, *arguments, task="site/task.py:Pull", **options):
        self.invite(name)
        identity = "--state", name, "--invite", f"{name}.invite"
        offer = ["--task", task] if task else []
        return self.command("worker", "--stay", *offer, *identity, *arguments, **options)

    def submit(self, name, *arguments):
        return self.admin("submit", "job/job.toml", "--name", name, *arguments)

    def job_states(self):
        return {job["name"]: job["state"] for job in fedstride.jobs(self.state)}

    def w(self, name):
        return load_file(self.state / "runs" / name / "model.safetensors")["w"].item()

    def run_status(self, name):
        found = self.command("status", "--json", "--state", self.state / "runs" / name)
        return json.loads(found.succeeds().stdout)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """Its tests share one coordinator and two workers, which must outlive them all."""
    with Standing(tmp_path_factory.mktemp("standing")) as hub:
        hub.start()
        hub.staying = [hub.site("a"), hub.site("b", "--share-tracebacks")]
        yield hub
        assert [worker.status for worker in hub.staying] == [None, None]


def test_faulty_jobs_fail_alone(hub):
    hub.submit("typo", "--set=options.falt=1", "--wait").fails("typo failed", "do not fit Pull")
    hub.submit("crash", "--set=options.fault=coordinator", "--wait").fails("killed by SIGSEGV")
    hub.submit("segfault", "--set=options.fault=segfault", "--wait").fails("killed by SIGSEGV")
    place = "The task raised ValueError. (task.py, line 22, in train_data)"
    one = '--set=workers={sites=["%s"],quorum=1}'
    for name, shares in (("a", False), ("b", True)):
        hub.submit(name, "--set=options.fault=raise", one % name, "--wait").fails(place)
        status = hub.run_status(name)
        assert [worker["failure"] for worker in status["workers"]] == [place]
        assert ("Lovelace" in json.dumps(status)) == shares
    hub.submit("good", "--wait").succeeds()
    assert hub.w("good") == 1.5 and "Lovelace" not in hub.server.stderr
    assert load_file(hub.folder / "a/model.safetensors")["w"].item() == 1.5
    hub.submit("good").fails("done already", "--resume")
    hub.submit("good", "--resume", "--set=rounds=3", "--wait").succeeds()
    assert hub.run_status("good")["round"] == 3
    summary = hub.command("audit", "--state", "a").succeeds().stdout
    assert "segfault" in summary and "Lovelace" not in summary


def test_a_sites_own_models_outlast_other_jobs_and_a_quorum_outlasts_a_site(hub):
    hub.submit("tuned", "--set=local.finetune=1", "--wait").succeeds()
    without_b = "--set=options.fault=b", "--set=workers.quorum=1", "--wait"
    assert "done" in hub.submit("partial", *without_b).succeeds().stderr
    assert (hub.w("partial"), hub.run_status("partial")["never_counted"]) == (1, ["b"])
    hub.submit("tuned", "--set=local.finetune=1", "--resume", "--wait").succeeds()
    [kept] = (hub.folder / "b/kept-results").glob("tuned-*/model.safetensors")
    assert (hub.w("tuned"), load_file(kept)["w"].item()) == (1.5, 2)


def test_new_code_is_loaded_afresh_and_other_code_is_refused(hub):
    write_task(hub.folder / "job", 5.0)
    hub.submit("stale", "--wait").fails("The task Pull of", "differs from the job's")
    write_task(hub.folder / "site", "5.0  # a comment\r\n")
    hub.submit("fresh", "--wait").succeeds()
    assert hub.w("fresh") == 5.5
    for folder in ("job", "site"):
        write_task(hub.folder / folder, 1.0)


def test_jobs_on_other_sites_run_at_once_and_a_hung_one_shows_and_is_cancelled(hub):
    (hold := hub.folder / "hold").touch()
    job, keys = hub.folder / "job/job.toml", {"workers.quorum": 1}
    hung = {"options": {"fault": str(hold)}, "workers": {"sites": ["a"]}}
    fedstride.submit(job, hub.state, "hung", **keys, **hung)
    fedstride.submit(job, hub.state, "beside", wait=True, workers={"sites": ["b"]}, **keys)
    fedstride.submit(job, hub.state, "behind")
    assert hub.w("beside") == 1  # b is this job's first site
    hub.until(lambda: any(worker.stalled for worker in hub.status().workers))
    assert "hung: training, batch 1, where it has been" in hub.admin("status").succeeds().stdout
    assert hub.job_states()["behind"] == "queued"
    figures = scrape(hub.metrics_port)
    assert (figures["jobs", "running"], figures["jobs", "queued"]) == (1, 1)
    assert {key: n for key, n in figures.items() if key[0] == "workers"} == {
        ("workers", "training", "hung"): 1
    }
    hub.admin("cancel", "hung").succeeds()
    hub.until(lambda: hub.job_states()["behind"] == "done")
    assert hub.job_states()["hung"] == "cancelled"


def test_a_sweep_is_a_snapshot_and_outlasts_a_kill(hub):
    (hold := hub.folder / "hold").touch()
    sweep = "--sweep=local.lr=0.5,1", f"--set=options.fault={hold}", "--set=workers.lease=5"
    hub.submit("lr", *sweep).succeeds()
    shutil.move(hub.folder / "job", hub.folder / "moved")
    hub.until(lambda: "lr-0.5: training" in hub.states().values())
    hub.server.kill()
    hold.unlink()
    hub.serve().until(lambda: hub.job_states()["lr-1"] == "done")
    assert (hub.w("lr-0.5"), hub.w("lr-1")) == (1.125, 1.5)
    shutil.move(hub.folder / "moved", hub.folder / "job")
    hub.command("report", hub.state, "--out", "all.html").succeeds()
    assert "lr-0.5" in (hub.folder / "all.html").read_text()


def test_an_owner_approves_each_job_before_its_files_are_imported(hub):
    imports, only = hub.folder / "imports", '--set=workers={sites=["c"],quorum=1}'
    worker = hub.site("c", "--ask", task=None, environment={"IMPORTS": str(imports)})

    def site(*arguments):
        return hub.command(*arguments, "--state", "c")

    def pending(times):
        worker.says("waits for approval", times)
        return json.loads(site("pending", "--json").succeeds().stdout)[0]

    first = hub.submit("asked", only, "--wait")
    request = pending(1)
    assert request["files"] == ["task/task.py", "task/shift.py"] and not imports.exists()
    hub.until(lambda: "waiting for its owner's approval" in hub.states()["c"])
    site("approve", "0" * 16).fails("is not the digest")
    site("approve", request["digest"][:8]).succeeds()
    assert first.succeeds() and hub.w("asked") == 1 and imports.exists()
    imports.unlink()
    write_task(hub.folder / "job", 7.0)
    second = hub.submit("changed", only, "--set=rounds=1", "--wait")
    request = pending(2)
    assert {"rounds: 2 -> 1", "-SHIFT = 1.0", "+SHIFT = 7.0"} <= set(request["changes"])
    assert "the model's trained tensors, up to 1 times" in site("pending").succeeds().stdout
    site("reject", request["digest"]).succeeds()
    second.fails("The owner of c has rejected the job")
    assert not imports.exists()
    hub.admin("revoke", "c").succeeds()
    worker.fails("revoked")
    hub.submit("revoked", only).fails("c, who must be invited first")
    write_task(hub.folder / "job", 1.0)


def test_an_adapted_task_and_a_changed_one_are_recorded(fed):
    write_task(fed.folder, 1.0)
    write_task(fed.folder / "own", 3.0)
    (fed.folder / "job.toml").write_text(JOB)
    fed.task, coordinator = "task.py:Pull", fed.coordinator()
    fed.worker("same")
    fed.task = "own/task.py:Pull"
    fed.worker("other").fails("The task Pull of other differs", "--adapted")
    coordinator.says("other left: The task Pull of other differs")
    fed.worker("other", "--adapted")
    coordinator.succeeds()
    first = json.loads((fed.state / "scores.json").read_text())
    assert list(first["adapted"]) == ["other"] and first["adapted"]["other"] != first["task"]
    write_task(fed.folder, 3.0)
    coordinator = fed.coordinator("--set=rounds=3")
    fed.worker("same"), fed.worker("other")
    assert "from round 3 on, the code has changed" in coordinator.succeeds().stderr
    second = json.loads((fed.state / "scores.json").read_text())
    assert second["earlier_tasks"] == {"2": first["task"]}
    assert second["task"] == first["adapted"]["other"]
