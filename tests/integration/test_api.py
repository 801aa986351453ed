"""`fedstride.run` and `fedstride.simulate`, from the places where people call them."""

import json
import random
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from jupyter_client.manager import start_new_kernel

import fedstride
from tests.support.processes import wait_for
from tests.support.tasks import Bowl

# The two sites pull w halfway to 0 and to 8, so their mean is halfway to 4: w is 2, 3, 3.5, ...
TASK = """
import time
from pathlib import Path
import torch
import fedstride

FAR = torch.tensor(8.0)

class Pull(fedstride.Task):
    def __init__(self, pause_at=-1):
        self.pause_at = pause_at

    def model(self):
        return torch.nn.ParameterDict({"w": torch.zeros(1)})

    def train_data(self, site):
        return torch.utils.data.TensorDataset(site.index * FAR[None])

    def holdout_data(self):
        return torch.utils.data.TensorDataset(FAR[None] / 2)

    def loss(self, model, batch):
        if model.training and model["w"] == self.pause_at:
            print("paused")
            time.sleep(600)
        return (model["w"] - batch[0]).square().sum() / 2

KEYS = dict(workers={"count": 2, "quorum": 2}, local={"lr": 0.5}, threads=1, device="cpu")
"""
JOB = 'task = "{}"\nrounds = 9\nworkers.count = 2\nlocal.lr = 0.5\nalgorithm.name = "fedavg"'


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Where calls keep their temporary files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    (tmp_path / "tmp").mkdir()
    return lambda: list((tmp_path / "tmp").glob("fedstride-*"))


def alive(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return list(filter(is_alive, processes))


class Notebook:
    def __init__(self):
        self.kernel, self._client = start_new_kernel(startup_timeout=120)

    def execute(self, cell, on_output=lambda text: None):
        self.shown = ""

        def receive(message):
            self.shown += (text := message["content"].get("text", ""))
            if text:
                on_output(self.shown)

        return self._client.execute_interactive(cell, output_hook=receive, timeout=150)["content"]

    def close(self):
        self._client.stop_channels()
        self.kernel.shutdown_kernel(now=True)


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    yield (opened := Notebook())
    opened.close()


@pytest.mark.timeout(400)
def test_a_notebooks_own_classes_train_are_interrupted_and_resume(notebook, scratch):
    heavy_ball = """
import asyncio
asyncio.get_running_loop()
torch.set_num_threads(2)
torch.ones(2**22).exp().sum()  # which starts torch's threads

class HeavyBall(fedstride.Algorithm):
    keeps = ("velocity",)

    def combine(self, block):
        block.kept["velocity"] += block.mean - block.start - block.kept["velocity"] / 4
        return block.start + block.kept["velocity"]

KEYS |= dict(state="state", rounds=3, algorithm=HeavyBall)
"""
    assert notebook.execute(TASK + heavy_ball)["status"] == "ok"
    started = []

    def interrupt(shown):
        if "round 2/3" in shown and "paused" in shown and not started:
            started.extend(psutil.Process(notebook.kernel.provisioner.pid).children(True))
            notebook.kernel.interrupt_kernel()

    # The means are 2, 3 and 4.25, the velocities 2, 2.5 and 1.625, and so w is 2, 4.5 and 6.125.
    reply = notebook.execute('fedstride.run(Pull, options={"pause_at": 4.5}, **KEYS)', interrupt)
    assert reply["ename"] == "KeyboardInterrupt"
    assert len(started) >= 4 and not scratch()  # the command, its coordinator and two workers
    wait_for(lambda: not alive(started))

    notebook.execute("model, history = fedstride.run(Pull, **KEYS)")
    assert "resuming after round 2" in notebook.shown
    notebook.execute('print(model["w"].item(), [line["holdout"]["loss"] for line in history])')
    assert notebook.shown == "6.125 [2.0, 0.125, 2.2578125]\n"
    assert not list(Path("state").rglob("*.pickle"))

    faulty = """
class Faulty(Pull):
    def model(self):
        return {"narrow": 1}["wide"]

fedstride.simulate(Faulty, "other", rounds=1, workers={"count": 1})
"""
    reply = notebook.execute(faulty)
    assert reply["ename"] == "FedstrideError"
    assert 'return {"narrow": 1}["wide"]' in reply["evalue"]
    assert reply["evalue"].endswith("KeyError: 'wide'")


def test_a_script_needs_no_guard_and_its_death_ends_the_run(scratch):
    calls = """
KEYS |= dict(state="state", algorithm="fedavg", processes=2, quiet=True)
print(fedstride.simulate(Pull, rounds=2, **KEYS).model["w"].item(), flush=True)
fedstride.simulate(Pull, rounds=3, options={"pause_at": 3}, **KEYS)
"""
    Path("script.py").write_text(TASK + calls)
    with subprocess.Popen([sys.executable, "script.py"], stdout=subprocess.PIPE) as script:
        try:
            assert script.stdout.readline() == b"3.0\n"
            assert script.stdout.readline().startswith(b"paused")
            started = psutil.Process(script.pid).children(recursive=True)
            assert len(started) >= 3 and scratch()  # the command and two players
        finally:
            script.kill()
    wait_for(lambda: not alive(started) and not scratch())


def test_a_job_file_stops_early_and_an_edited_task_goes_on(capsys):
    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    Path("task.py").write_text(TASK)
    Path("job.toml").write_text(JOB.format("task.py:Pull"))
    seed()
    expected = draws()
    seed()
    # The holdout loss is (4 - w)^2 / 2: 2, 1/2, 1/8, ...
    model, history = fedstride.simulate("job.toml", "state", stop={"target": 0.2}, processes=1)
    assert (model["w"].item(), model.training) == (3.5, False)
    assert history == list(map(json.loads, Path("state/metrics.jsonl").read_text().splitlines()))
    assert [line["holdout"]["loss"] for line in history] == [2, 0.5, 0.125]
    assert "stopping after round 3" in capsys.readouterr().out
    assert draws() == expected

    edited = TASK.replace("torch.nn.ParameterDict", "Edited")
    Path("task.py").write_text(edited + "class Edited(torch.nn.ParameterDict): ...")
    model, history = fedstride.simulate("job.toml", "state", rounds=4, processes=1)
    assert (type(model).__name__, model["w"].item(), len(history)) == ("Edited", 3.75, 4)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import os; os.write(2, b'last words'); os._exit(9)", "(?s)status 9.*last words"),
        ("import fedstride; fedstride.run('job.toml', 'state')", "under `if __name__"),
    ],
)
def test_a_task_file_that_cannot_be_imported(code, cause):
    Path("task.py").write_text(code)
    Path("job.toml").write_text(JOB.format("task.py:Pull"))
    with pytest.raises(fedstride.FedstrideError, match=cause):
        fedstride.simulate("job.toml", "state", processes=1)


def locked_task():
    class Locked(Bowl):
        lock = threading.Lock()

    return Locked


@pytest.mark.parametrize(
    ("job", "keys", "cause"),
    [
        ("absent.toml", {}, "absent.toml does not exist"),
        (Bowl(), {}, "a subclass of fedstride.Task, not <"),
        (Bowl, {"lr": 0.1}, "^unknown key lr; the nearest known one is local.lr"),
        (Bowl, {"rounds": "3"}, "^rounds accepts a whole number"),
        (Bowl, {"options": {"sizes": [None]}}, "options.sizes cannot hold None"),
        (Bowl, {"local": {"steps": 1, "epochs": 1}}, "set one of"),
        (Bowl, {"threads": 0}, "'--threads': 0 is not in the range"),
        (Bowl, {"ray": "127.0.0.1:1"}, "never sent over a network"),
        (locked_task(), {}, "Locked cannot be handed to another process.*lock"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(job, keys, cause):
    with pytest.raises(fedstride.FedstrideError, match=cause):
        fedstride.simulate(job, "state", **{"rounds": 1, "workers": {"count": 1}} | keys)
    assert not Path("state").exists()


@pytest.fixture
def handed(monkeypatch):
    """What a call hands to the process that trains."""
    calls = []
    monkeypatch.setattr("fedstride.api.calls.execute", lambda call, *_, **__: calls.append(call))
    monkeypatch.setattr("fedstride.api.calls.read_result", lambda *_: calls.pop())
    Path("job.toml").write_text(JOB.format("task.py:Pull"))
    return lambda **keys: fedstride.simulate("job.toml", "state", **keys)


def test_keys_mean_what_they_do_in_python(tmp_path, handed):
    scalars = st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(-1e300, 1e300)

    @given(st.lists(scalars | st.text() | st.dictionaries(st.text(), scalars), max_size=3))
    def survives(value):
        assert repr(handed(options={"a.b": value}).job.options["a.b"]) == repr(value)

    survives()
    job = handed(local={"steps": np.int64(3)}, workers={"data": ("a", Path("b"))}).job
    assert (job.local.steps, job.local.lr) == (3, 0.5)
    assert job.workers.data == [str(tmp_path / "a"), str(tmp_path / "b")]


def test_no_setting_of_the_file_or_the_environment_is_lost(handed, monkeypatch):
    with Path("job.toml").open("a") as file:
        file.write("\nprivacy.per_site = {epsilon = 1, delta = 1e-9, clip = 0.01}")
    monkeypatch.setenv("FEDSTRIDE_SET", "privacy.secure_aggregation=true rounds=4")
    monkeypatch.setenv("FEDSTRIDE_THREADS", "3")
    monkeypatch.setenv("FEDSTRIDE_TENSORBOARD", "1")
    call = handed(privacy={"per_site": {"epsilon": 3}}, rounds=5, tensorboard=False)
    assert call.job.privacy.per_site.model_dump() == {"epsilon": 3, "delta": 1e-9, "clip": 0.01}
    assert (call.job.privacy.secure_aggregation, call.job.rounds) == (True, 5)
    assert (call.options["threads"], call.options["tensorboard"]) == (3, False)
