"""fedstride with its defaults: stride-plus, mutual TLS, digests and durable state."""

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from safetensors import safe_open

from benchmarks.measurement import Measurement
from benchmarks.processes import Process, Run, free_port
from benchmarks.work import TENSORS, Work

FEDSTRIDE = Path(sys.executable).with_name("fedstride")
TASK = "benchmarks.programs.task:AddOne"
DEFAULT = "stride-plus"
BATCH_NORM_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


def measure(
    work: Work,
    folder: Path,
    *,
    shape: str = "",
    together: bool = False,
    algorithm: str = DEFAULT,
    settings: Sequence[str] = (),
    relative_error: float = 1e-5,
) -> Measurement:
    """By `coordinator`, `invite` and `worker`; or `together`, by `run`, with memory unmeasured."""
    more = [f"--set={setting}" for setting in (f"algorithm.name={algorithm}", *settings)]
    with Run(folder) as run:
        write_job(run, work, shape)
        if together:
            coordinator = run.start("run", FEDSTRIDE, "run", "job.toml", "--state", "state", *more)
            workers = [coordinator]
        else:
            coordinator = start_coordinator(run, free_port(), *more)
            workers = [start_worker(run, index, TASK) for index in range(work.workers)]
        metrics = run.folder / "state/metrics.jsonl"
        run.wait_until(lambda: metrics.exists() and metrics.stat().st_size > 0)
        at_start, coordinator.peak_mb = coordinator.peak_mb, 0
        run.wait_until(coordinator.has_finished)
        later, coordinator.peak_mb = coordinator.peak_mb, max(at_start, coordinator.peak_mb)
        if any(len(line["workers"]) != work.workers for line in lines(run)):
            raise ValueError("a round went on without one of the workers")
        check(
            run,
            shape,
            expected_value(algorithm, work.rounds),
            1e-2 if shape == "bf16" else relative_error,
        )
        measured = Measurement.of_run(work, run.started, round_ends(run), coordinator, workers)
        if together:
            return replace(measured, coordinator_peak_mb=0, worker_peak_mb=0)
        return replace(measured, coordinator_later_mb=later)


def write_job(run: Run, work: Work, shape: str = "") -> None:
    (run.folder / "job.toml").write_text(
        f'task = "{TASK}"\nrounds = {work.rounds}\nworkers.count = {work.workers}\n'
        f'options = {{ work = "{work.to_argument()}", shape = "{shape}" }}\nlocal.steps = 1\n'
    )


def start_coordinator(run: Run, port: int, *more: object) -> Process:
    arguments = "job.toml", "--state", "state", "--listen", f"127.0.0.1:{port}", *more
    return run.start("coordinator", FEDSTRIDE, "coordinator", *arguments)


def start_worker(run: Run, index: int, task: str, *more: object) -> Process:
    name = f"site-{index}"
    run.start(
        f"invite-{name}", FEDSTRIDE, "invite", name, "--state", "state", "--out", f"{name}.invite"
    ).wait()
    arguments = "--task", task, "--state", name, "--invite", f"{name}.invite"
    return run.start(name, FEDSTRIDE, "worker", *arguments, *more)


def lines(run: Run) -> list[dict[str, Any]]:
    return list(map(json.loads, (run.folder / "state/metrics.jsonl").read_text().splitlines()))


def round_ends(run: Run) -> list[float]:
    """Counted back from the moment that the last round's line was written."""
    elapsed = list(accumulate(line["seconds"] for line in lines(run)))
    last = (run.folder / "state/metrics.jsonl").stat().st_mtime
    return [last - elapsed[-1] + seconds for seconds in elapsed]


def expected_value(algorithm: str, rounds: int) -> float:
    """With one step a round, beta is the momentum."""
    anchor, start, average = 0.0, 1.0, 1.0
    for age in range(1, rounds):
        momentum = min(0.85, age / (age + 4)) if algorithm == DEFAULT else 0.8
        anchor, start = start, start + 1 + momentum * (start + 1 - anchor)
        average = start + age / (age + 7) * (average - start)
    return average if algorithm == DEFAULT else start


def check(run: Run, shape: str, expected: float, relative_error: float) -> None:
    with safe_open(run.folder / "state/model.safetensors", "pt") as model:
        names = [name for name in model.keys() if not name.endswith(BATCH_NORM_BUFFERS)]  # noqa: SIM118
        if not names or (not shape and len(names) != TENSORS):
            raise ValueError(f"the final model has {len(names)} tensors")
        for name in names:
            for value in map(float, model.get_tensor(name).aminmax()):
                if not abs(value / expected - 1) <= relative_error:
                    raise ValueError(f"final tensor {name} holds {value}, not {expected}")
