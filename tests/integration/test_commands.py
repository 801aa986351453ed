import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from safetensors.torch import load_file

from fedstride.tasks.digits import Digits

FEDSTRIDE = Path(sys.executable).with_name("fedstride")


def test_the_demo_shows_all_three_in_order(fed):
    output = fed.command("demo").succeeds().stdout
    plus, stride, fedavg = map(int, re.findall(r"(\d+) rounds to reach 90%", output))
    assert plus < stride <= fedavg / 2
    model = fed.folder / re.search(r"model is (\S+)", output)[1]
    Digits().model().load_state_dict(load_file(model), strict=True)


def test_init_gives_a_job_that_learns_and_overwrites_nothing(fed):
    suggestion = fed.command("init", "my project").succeeds().stdout
    assert "fedstride run 'my project/job.toml'" in suggestion
    fed.command("init", "my project").fails("task.py already exists")
    environment = {"FEDSTRIDE_STATE": str(fed.state)}
    run = fed.command("run", "my project/job.toml", environment=environment).succeeds()
    assert fed.lines()[-1]["test"]["accuracy"] > 0.9
    assert "round 20/20" in run.stderr and "\x1b" not in run.stderr
    status = json.loads(fed.admin("status", "--json").succeeds().stdout)
    assert (status["state"], status["round"]) == ("done", 20)
    assert "done: 20 of 20 rounds finished" in fed.admin("status").succeeds().stdout


@pytest.mark.parametrize("command", [["--help"], ["invite", "a"], ["status"], ["revoke", "b"]])
def test_light_commands_do_not_import_torch(fed, command):
    fed.invite("b")
    environment = {"FEDSTRIDE_STATE": str(fed.state), "FEDSTRIDE_ADVERTISE": "localhost:1"}
    result = subprocess.run(
        [FEDSTRIDE, *command],
        env=os.environ | environment | {"PYTHONPROFILEIMPORTTIME": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    imported = set(re.findall(r"\| +(\S+)$", result.stderr, re.MULTILINE))
    assert "click" in imported and not imported & {"torch", "numpy"}


def test_a_terminal_gets_a_live_display(fed):
    fed.job("Bowl", 3, 2)
    reader, terminal = pty.openpty()
    command = [FEDSTRIDE, "run", "job.toml", "--state", "state"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, cwd=fed.folder, stderr=terminal, env=environment) as run:
        os.close(terminal)
        screen = b""
        with suppress(OSError):  # how a terminal says that it has closed
            while data := os.read(reader, 65536):
                screen += data
    os.close(reader)
    assert run.returncode == 0
    assert b"last counted" in screen and b"round 3/3" in screen
    assert screen.rindex(b"\x1b[?25h") > screen.rindex(b"\x1b[?25l")  # the cursor is back


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "task=nowhere.py:T"], "nowhere.py does not exist"),
        (["--set", "task=nowhere:T"], "No module named nowhere"),
        (["--set", "task=fedstride.tasks.digits:Digit"], "named Digit. It has: Digits"),
        (["--set", "options.size=1"], "unexpected keyword argument 'size'. It accepts: sizes"),
        (["--set", 'workers.data=["gone.csv"]'], "gone.csv, which does not exist"),
        (["--set", "local.lr=fast"], "local.lr accepts a number"),
        (["--device", "cuda:99"], "--device cuda:99 is not available here. Use: auto, cpu"),
    ],
)
def test_a_mistake_gets_one_line(fed, arguments, message):
    run = fed.job("Bowl", 1, 1).run(*arguments).fails(message)
    assert len(run.stderr.splitlines()) == 1


def test_each_site_gets_its_own_data_and_the_modules_beside_its_task(fed):
    (fed.folder / "reading.py").write_text("def read(path): return int(path.read_text())")
    (fed.folder / "task.py").write_text(
        "from reading import read\n"
        "from tests.support.tasks import Bowl, TensorDataset, torch\n"
        "class Mine(Bowl):\n"
        "    def train_data(self, site):\n"
        "        return TensorDataset(torch.full((read(site.data) * site.count,), site.index))\n"
    )
    (fed.folder / "a").write_text("3")
    (fed.folder / "b").write_text("5")
    fed.job("Bowl", 1, 2, workers={"data": ["a", "b"]}).run("--set", "task=task.py:Mine").succeeds()
    assert [worker.examples for worker in fed.status().workers] == [6, 10]


def test_a_folder_with_other_peoples_files_is_not_taken_over(fed):
    (fed.state / "checkpoints").mkdir(parents=True)
    (fed.state / "checkpoints" / "precious.pt").touch()
    fed.job("Bowl", 1, 1).run().fails("checkpoints is not fedstride's")
    assert (fed.state / "checkpoints" / "precious.pt").exists()


def test_set_adds_to_the_environment(fed):
    environment = {"FEDSTRIDE_SET": "rounds=2 options.sizes=[3, 5]"}
    fed.job("Bowl", 1, 2).run("--set", "rounds=3", environment=environment).succeeds()
    assert (len(fed.lines()), [each.examples for each in fed.status().workers]) == (3, [3, 5])


def test_the_demo_loses_no_setting(fed):
    environment = {"FEDSTRIDE_SET": "algorithm.name=fedprox"}
    fed.command("demo", "--set", "rounds=1", environment=environment).fails("no algorithm.name")


@pytest.mark.parametrize(
    ("demand", "message"),
    [
        ("--require-delta=1e-6", "nothing without --require-epsilon"),
        ("--require-epsilon=nan", "not nan"),
    ],
)
def test_a_demand_that_would_do_nothing_is_refused(fed, demand, message):
    worker = fed.job("Bowl", 1, 1).worker("a", demand)
    assert worker.wait() == 2 and message in worker.stderr


def test_a_process_that_has_started_others_exits_in_silence():
    code = "from fedstride.launch import processes; processes.start('', 0, lambda: None).join()"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
