import json
import signal
from datetime import datetime

import pytest

NOISY = """
import os, sys, warnings
from tests.support.tasks import Bowl

class Noisy(Bowl):
    def train_data(self, site):
        print("printed", file=sys.stderr)
        warnings.warn("warned")
        os.write(2, b"native \\xff \\x1b[31m\\n")
        return super().train_data(site)

class Broken(Bowl):
    def train_data(self, site):
        raise ValueError("no\\nrows")

class Crashing(Bowl):
    def train_data(self, site):
        os.write(2, b"last words")
        os._exit(9)
"""


def entries(fed, process):
    fed.until(lambda: not process.group())
    found = [json.loads(line, parse_constant=pytest.fail) for line in process.stderr.splitlines()]
    assert all(datetime.fromisoformat(entry.pop("time")).tzinfo for entry in found)
    return found


def run_task(fed, name):
    (fed.folder / "task.py").write_text(NOISY)
    return fed.job("Bowl", 1, 1).run("--set", f"task=task.py:{name}", "--json-logs")


def test_what_a_task_writes_to_stderr_is_json_too(fed):
    logged = entries(fed, run_task(fed, "Noisy").succeeds())
    others = [entry["message"] for entry in logged if entry.get("source") == "stderr"]
    assert others[0] == "printed" and others[-1] == "native \ufffd \x1b[31m"
    assert others[1].endswith("UserWarning: warned")
    assert {"level": "info", "message": "site-0 joined"} in logged


def test_a_childs_error_is_one_object_with_its_traceback(fed):
    run = run_task(fed, "Broken")
    assert run.wait() == 1
    (error,) = [entry for entry in entries(fed, run) if entry["level"] == "error"]
    assert (error["process"], error["message"]) == ("site-0", "The task raised ValueError.")
    assert error["traceback"].endswith("ValueError: no\nrows\n")


def test_the_last_words_of_a_crash_are_kept(fed):
    run = run_task(fed, "Crashing").fails("site-0 was killed (status 9)")
    assert {"level": "info", "message": "last words", "source": "stderr"} in entries(fed, run)


def test_a_signal_is_logged_and_leaves_no_process(fed):
    coordinator = fed.job("Bowl", 1, 1).coordinator("--json-logs")
    coordinator.says("listening on")
    coordinator.signal(signal.SIGTERM)
    assert coordinator.wait() == 143
    assert entries(fed, coordinator)[-1]["message"].startswith("stopped")


@pytest.mark.parametrize(
    ("arguments", "environment", "status", "message"),
    [
        (["--json-logs", "status", "--state", "a\nb"], {}, 1, "a\nb is not a coordinator's"),
        (["status", "--wrong", "--json-logs"], {}, 2, "No such option"),
        (["nonsense"], {"FEDSTRIDE_JSON_LOGS": "1"}, 2, "No such command"),
    ],
)
def test_a_mistake_is_one_object(fed, arguments, environment, status, message):
    command = fed.command(*arguments, environment=environment)
    assert command.wait() == status
    (entry,) = entries(fed, command)
    assert entry["level"] == "error" and entry["message"].startswith(message)
