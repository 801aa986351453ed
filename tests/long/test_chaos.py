"""`make chaos`: random SIGKILLs and link cuts, and still the undisturbed run's model.

FAULTS in the environment changes how many each run gets.
"""

import json
import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from tests.long.standing import Standing, children
from tests.support.federation import TASKS, Federation
from tests.support.proxy import Proxy

FAULTS_PER_RUN = int(os.environ.get("FAULTS", 100))
JOBS = [
    {"count": 3},
    {"count": 3, "algorithm": {"name": "fedavg"}},
    {"count": 4, "workers": {"per_round": 2}},
    {"count": 3, "workers": {"per_round": 2}, "transport": {"compression": "int4"}},
    {"count": 3, "workers": {"lease": 2}},
]
ALL, FEDAVG = {"count": 3, "quorum": 3}, {"name": "fedavg"}
QUEUE = {
    "personal": {"workers": ALL, "local": {"personal": ["1.*"], "finetune": 1}},
    "fedavg-personal": {"workers": ALL, "local": {"personal": ["3.*"]}, "algorithm": FEDAVG},
    "pair": {"workers": {"sites": ["site-0", "site-2"], "quorum": 2}},
    "fedavg-beside": {"workers": {"sites": ["site-1"], "quorum": 1}, "algorithm": FEDAVG},
    "compressed": {
        "workers": {"count": 3, "per_round": 2, "quorum": 2},
        "transport": {"compression": "int4"},
    },
    "pooled": {"workers": ALL, "scores": ["auroc", "f1"], "local": {"baseline": True}},
}


@pytest.mark.parametrize("seed", range(len(JOBS)))
def test_one_job(tmp_path, seed):
    dice, dealt = random.Random(seed), Counter()
    job = {"task": "Net", "seed": seed, "options": {"ballast": 600_000}} | JOBS[seed]
    with Federation(tmp_path / "chaos") as fed, Proxy(fed.port) as proxy:
        fed.advertised = f"127.0.0.1:{proxy.port}"
        fed.job(rounds=10**6, **job)
        starters = {"coordinator": fed.coordinator}
        starters |= {f"site-{i}": partial(fed.worker, f"site-{i}") for i in range(fed.count)}
        running = {name: start() for name, start in starters.items()}
        for _ in range(FAULTS_PER_RUN):
            if dice.random() < 0.5:  # or else it strikes while the last fault is being mended
                finished = len(fed.lines())
                fed.until(lambda finished=finished: len(fed.lines()) > finished)
            time.sleep(dice.uniform(0, 0.3))  # picks the moment; it waits for nothing
            victim = dice.choice([*starters, "coordinator", "link", "link"])
            dealt[victim.partition("-")[0]] += 1
            if victim == "link":
                proxy.cut()
                continue
            running[victim].kill()
            assert running[victim].status == -signal.SIGKILL, running[victim].stderr
            running[victim] = starters[victim]()
        running["coordinator"].kill()
        rounds = fed.status().round + 3
        running["coordinator"] = fed.job(rounds=rounds, **job).coordinator()
        for process in running.values():
            process.succeeds()
        assert not [each.stderr for each in fed.processes if "Traceback" in each.stderr]
    with Federation(tmp_path / "calm") as calm:
        assert calm.job(rounds=rounds, **job).run().wait(600) == 0
    assert fed.outcome() == calm.outcome()
    print(f"\nseed {seed}: {dict(dealt)} over {rounds} rounds; both end at {fed.digest()[:16]}")


class Queued(Standing):
    def __init__(self, folder):
        super().__init__(folder, f"{TASKS}:Net", 3)

    def add(self, name, **keys):
        kind, _, seed = name.rpartition("-")
        options = {"ballast": 600_000}
        self.submit(name, rounds=5, seed=int(seed), options=options, **QUEUE[kind], **keys)

    def progress(self):
        """Changes with each round, and with each job's end."""
        sizes = [path.stat().st_size for path in self.state.glob("runs/*/metrics.jsonl")]
        return sum(sizes), len(self.jobs("done"))

    def results(self, name):
        """The coordinator's model, scores and rounds, and the models that only the sites hold."""
        run = Federation(self.folder)
        run.state = self.state / "runs" / name
        own = {
            (site, path.name): path.read_bytes()
            for site in self.sites
            for path in self.folder.glob(f"{site}/kept-results/{name}-*/*.safetensors")
        }
        return run.outcome(), json.loads((run.state / "scores.json").read_text()), own


class Faults:
    """Each method deals one fault, or returns False if the design promises nothing after it."""

    def __init__(self, fed, proxy, dice):
        self.fed, self.proxy, self.dice = fed, proxy, dice
        self.running = {"serve": fed.serve()} | {name: fed.site(name) for name in fed.sites}
        self.site_kills, self.to_resume, self.resumed = {name: [] for name in fed.sites}, set(), 0

    def link(self):
        self.proxy.cut()
        return True

    def serve(self):
        return self._restart("serve", self.fed.serve)

    def worker(self):
        name = self.dice.choice(self.fed.sites)
        self.site_kills[name].clear()
        return self._restart(name, partial(self.fed.site, name))

    def job_at_a_site(self):
        """A site gives a job up after three failures in a row, so no job gets more than two."""
        name, done = self.dice.choice(self.fed.sites), len(self.fed.jobs("done"))
        if sum(done - then < 3 for then in self.site_kills[name]) == 2:
            return False
        if "connected" not in self.running[name].stderr:  # its child may be the check at the start
            return False
        if is_dealt := any(map(kill, children(self.running[name].pid))):
            self.site_kills[name].append(done)
        return is_dealt

    def job_at_the_coordinator(self):
        """This fails the job, to be resumed. Few moments allow it, so wait for one."""
        self.fed.until(lambda: self.is_finished() or self._kill_resumable(), 120)
        return bool(self.fed.jobs("queued", "running", "failed"))

    def _kill_resumable(self):
        """A site drops its anchor if another job comes first, and only FedAvg needs none."""
        is_alone = len(self.fed.jobs("queued", "running")) == 1
        for pid in job_processes(self.running["serve"]):
            with suppress(OSError):
                folder = Path(f"/proc/{pid}/cwd").readlink()
                name = folder.parent.name
                is_begun = (folder.parent / "metrics.jsonl").stat().st_size
                if is_begun and (is_alone or name.startswith("fedavg")):
                    self.to_resume.add(name)
                    return kill(pid)
        return False

    def is_finished(self):
        """Whether every job is done. Resumes those whose process at the coordinator was killed."""
        for name, process in self.running.items():
            assert process.status is None, f"{name}\n{process.stderr}"
        for job in self.fed.jobs("failed"):
            assert job.name in self.to_resume, job.error
            assert "The process that runs the job's code was killed by SIGKILL" in job.error
            self.fed.add(job.name, resume=True)
            self.resumed += 1
        return not self.fed.jobs("queued", "running", "failed")

    def _restart(self, name, start):
        self.running[name].kill()
        assert self.running[name].status == -signal.SIGKILL, self.running[name].stderr
        self.running[name] = start()
        return True


def job_processes(server):
    return [pid for fork_server in children(server.pid) for pid in children(fork_server)]


def kill(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
        return True
    return False


def test_a_queue_of_jobs(tmp_path):
    dice, dealt, names = random.Random(0), Counter(), []
    with Queued(tmp_path / "chaos") as fed, Proxy(fed.port) as proxy:
        fed.advertised = f"127.0.0.1:{proxy.port}"
        faults = Faults(fed, proxy, dice)
        kinds = [faults.link, faults.serve, faults.worker, faults.job_at_the_coordinator]
        kinds += [faults.link, faults.job_at_a_site, faults.job_at_a_site]
        while dealt.total() < FAULTS_PER_RUN:
            if faults.is_finished():
                for kind in QUEUE:
                    names.append(f"{kind}-{len(names)}")
                    fed.add(names[-1])
            if dice.random() < 0.5:  # or else it strikes while the last fault is being mended
                before = fed.progress()
                fed.until(lambda at=before: faults.is_finished() or fed.progress() != at, 120)
            time.sleep(dice.uniform(0, 0.3))  # picks the moment; it waits for nothing
            fault = dice.choice(kinds)
            dealt[fault.__name__] += fault()
        fed.until(faults.is_finished, 600)
        for site in fed.sites:
            assert fed.audit(site)["intact"]
        assert not [each.stderr for each in fed.processes if "Traceback" in each.stderr]
    with Queued(tmp_path / "calm") as calm:
        calm.serve(), [calm.site(name) for name in calm.sites]
        for name in names:
            calm.add(name)
        calm.until(lambda: not calm.jobs("queued", "running"), 600)
    assert len(calm.results(names[0])[2]) == 3  # so that the sites' own models are compared
    for name in names:
        assert fed.results(name) == calm.results(name), name
    print(f"\n{dict(dealt)} over {len(names)} jobs, with {faults.resumed} resumed")


def test_a_slow_stop_fails_no_job(tmp_path):
    with Standing(tmp_path, f"{Path(__file__).with_name('tasks.py')}:SlowToOpen", 2) as fed:
        server = fed.serve()
        for site in fed.sites:
            fed.invite(site)
            fed.submit(site, rounds=1, workers={"sites": [site]})
        fed.until(lambda: len(list(fed.state.glob("runs/*/job/opening"))) == 2)
        os.kill(job_processes(server)[0], signal.SIGSTOP)  # so the other ends seconds before it
        server.signal(signal.SIGTERM)
        assert server.wait() == 143
        assert len(fed.jobs("running")) == 2
