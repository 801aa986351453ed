"""`make chaos`: random SIGKILLs and link cuts, and still the undisturbed run's model."""

import random
import signal
import time
from collections import Counter
from functools import partial

import pytest

from tests.support.federation import Federation
from tests.support.proxy import Proxy

FAULTS_PER_RUN = 100
JOBS = [
    {"count": 3},
    {"count": 3, "algorithm": {"name": "fedavg"}},
    {"count": 4, "workers": {"per_round": 2}},
    {"count": 3, "workers": {"per_round": 2}, "transport": {"compression": "int4"}},
    {"count": 3, "workers": {"lease": 2}},
]


@pytest.mark.parametrize("seed", range(len(JOBS)))
def test_chaos(tmp_path, seed):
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
