import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress


def test_watching_outlasts_a_stop_and_ends_with_the_run(fed):
    fed.job("Bowl", 2, 1).invite("a")
    text, objects = fed.admin("status", "--watch"), fed.admin("status", "--watch", "--json")
    fed.until(lambda: text.stdout and objects.stdout)
    fed.coordinator()
    fed.until(lambda: "waiting for a (not connected)" in text.stdout)
    fed.worker("a")

    lines = text.succeeds().stdout.splitlines()
    assert lines[0] == "stopped: 0 of ? rounds finished"
    assert lines[-1].startswith("done: 2 of 2 rounds finished; round 2: train loss")
    assert len(set(lines)) == len(lines)
    states = [json.loads(line)["state"] for line in objects.succeeds().stdout.splitlines()]
    assert (states[0], states[-1]) == ("stopped", "done")


def test_watching_a_failed_run_fails_with_its_reason(fed):
    fed.job("Bowl", 1, 1, options={"sizes": [0]}).run().fails("every site is empty")
    fed.admin("status", "--watch").fails("every site is empty")


def test_a_terminal_is_redrawn_and_left_as_it_was(fed):
    fed.invite("[bold]a")
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "fedstride", "status", "--watch", "--state", fed.state]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment) as watcher:
        os.close(terminal)
        screen = b""
        while b"invited" not in screen:
            screen += os.read(reader, 65536)
        watcher.send_signal(signal.SIGINT)
        with suppress(OSError):  # how a terminal says that it has closed
            while data := os.read(reader, 65536):
                screen += data
    os.close(reader)
    assert watcher.returncode == 130
    assert b"[bold]a" in screen and b"the same command goes on" not in screen
    assert screen.rindex(b"\x1b[?25h") > screen.rindex(b"\x1b[?25l")  # the cursor is back
