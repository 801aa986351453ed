"""Flower's SecAgg+, in three ways that run the same two apps: in plaintext, and saving nothing."""

import json
import os
from dataclasses import replace
from pathlib import Path

from benchmarks import environments
from benchmarks.measurement import Measurement
from benchmarks.processes import Process, Run, free_port, require_loopback_only, wait_for_port
from benchmarks.ray_guard import confined_run
from benchmarks.work import EXAMPLES, Work

# Flower's defaults: 2**22 levels from -8 to 8, for values scaled by their weight over 1,000.
ERROR_A_ROUND = 16 / 2**22 * 1000 / EXAMPLES
PROJECT = """
[project]
name = "secagg"
version = "1.0.0"

[tool.flwr.app]
publisher = "benchmarks"
components.serverapp = "benchmarks.programs.secagg.coordinator:app"
components.clientapp = "benchmarks.programs.secagg.worker:app"
"""


def on_superlink(work: Work, folder: Path) -> Measurement:
    """SuperLink and SuperNodes, the only deployment on which Flower itself offers SecAgg+."""
    require_loopback_only()
    work = replace(work, rounds=2)  # each takes half a minute or more
    python, port = environments.python("flower", folder), free_port()
    with Run(folder) as run:
        run.environment["PATH"] = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
        run.environment["FLWR_SUPEREXEC_TASK_POLL_INTERVAL"] = "0.1"
        _write_work(run, work)
        _write_project(run, port)
        link = run.start("superlink", "flower-superlink", "--insecure", "--port", port)
        wait_for_port(port)
        node = "flower-supernode", "--insecure", "--superlink", f"127.0.0.1:{port}", "--port"
        nodes = [run.start(f"supernode-{n}", *node, free_port()) for n in range(work.workers)]
        submitted = run.start("submit", "flwr", "run", "app", "--stream")
        run.wait_until(submitted.has_finished)
        return _measured(run, work, link, nodes)


def in_simulation(work: Work, folder: Path) -> Measurement:
    """On Ray, at one CPU a client. It has no process for each worker, so memory is unmeasured."""
    python = environments.python("flower", folder)
    with confined_run(folder) as run:
        _write_work(run, work)
        whole = run.start("simulation", python, "-m", "benchmarks.programs.secagg.simulation")
        run.wait_until(whole.has_finished)
        measured = _measured(run, work, whole, [whole])
        return replace(measured, coordinator_peak_mb=0, worker_peak_mb=0)


def over_relay(work: Work, folder: Path) -> Measurement:
    """Lasting worker processes on `start_server`'s transport, through an adapter of ours."""
    require_loopback_only()
    program = environments.python("flower", folder), "-m", "benchmarks.programs.secagg.relay"
    port = free_port()
    with Run(folder) as run:
        _write_work(run, work)
        coordinator = run.start("coordinator", *program, "coordinator", port)
        workers = [run.start(f"worker-{n}", *program, "worker", port) for n in range(work.workers)]
        run.wait_until(coordinator.has_finished)
        return _measured(run, work, coordinator, workers)


def _write_work(run: Run, work: Work) -> None:
    """In a file, because Flower starts the apps and gives them no arguments."""
    (run.folder / "work").write_text(work.to_argument())


def _write_project(run: Run, port: int) -> None:
    app, home = run.folder / "app", run.folder / ".flwr"
    app.mkdir()
    (app / "pyproject.toml").write_text(PROJECT)
    home.mkdir()
    run.environment["FLWR_HOME"] = str(home)
    (home / "config.toml").write_text(
        '[superlink]\ndefault = "loopback"\n'
        f'[superlink.loopback]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )


def _measured(run: Run, work: Work, coordinator: Process, workers: list[Process]) -> Measurement:
    if not (round_ends := run.folder / "round_ends.json").exists():
        raise RuntimeError(f"the run ended with no checked model; see the logs in {run.folder}")
    ends = json.loads(round_ends.read_text())
    return Measurement.of_run(work, run.started, ends, coordinator, workers)
