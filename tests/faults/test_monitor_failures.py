"""A monitor that fails says so once, and the run goes on."""

import http.client
import os
import pty
import subprocess
import sys

import pytest

from fedstride.common.transport.address import Address
from fedstride.coordinator.status import Status
from fedstride.monitor.prometheus import Figures, serving
from fedstride.monitor.watching import Monitors, watching
from tests.support.federation import free_port
from tests.support.records import line, record


def scrape(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()
    finally:
        connection.close()


@pytest.mark.parametrize("command", ["run", "simulate"])
def test_a_tensorboard_folder_that_cannot_be_written(fed, command):
    fed.state.mkdir()
    (fed.state / "tensorboard").write_text("a file in its way")
    process = getattr(fed.job("Bowl", 3, 1), command)("--tensorboard").succeeds()
    assert process.stderr.count("the run goes on without TensorBoard") == 1
    assert len(fed.lines()) == 3


def test_damaged_lines_of_metrics_are_skipped(tmp_path, caplog):
    state, port = record(tmp_path, [{}]), free_port()
    state.metrics.write_text(line(1) + "{torn\n" + "\0\n" + line(4))
    with watching(state, Monitors(prometheus=Address("127.0.0.1", port))) as watch:
        for _ in range(2):
            watch(Status(state="running"))
        assert "fedstride_seconds_total 4.0" in scrape(port)  # two rounds of 2 s
    assert caplog.text.count("is damaged after round 1") == 1


def test_a_scrape_that_fails(caplog, capsys, monkeypatch):
    monkeypatch.setattr(Figures, "collect", lambda self: 1 / 0)
    with serving(Address("127.0.0.1", port := free_port()), Figures()):
        for _ in range(2):
            with pytest.raises(ConnectionError):
                scrape(port)
    assert caplog.text.count("ZeroDivisionError") == 1
    assert "Traceback" not in capsys.readouterr().err


@pytest.mark.parametrize("command", ["run", "simulate"])
def test_a_terminal_that_closes(fed, command):
    hold = fed.job("Held", 4, 1).hold("site-0", 2)
    reader, terminal = pty.openpty()
    words = [sys.executable, "-m", "fedstride", command, "job.toml", "--state", "state"]
    environment = os.environ | {"TERM": "xterm", "PYTHONUNBUFFERED": ""}
    with subprocess.Popen(words, cwd=fed.folder, stderr=terminal, env=environment) as run:
        os.close(terminal)
        try:
            screen = b""
            while b"round 1/4" not in screen:
                screen += os.read(reader, 65536)
        finally:
            os.close(reader)
            hold.unlink()
    assert (run.returncode, len(fed.lines())) == (0, 4)
