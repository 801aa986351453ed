"""`fedstride demo`: the same federation three times, with stride-plus, stride and FedAvg."""

import tempfile
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from rich.console import Console
from rich.table import Table

from fedstride.common.errors import FedstrideError
from fedstride.common.job.reading import read_job
from fedstride.common.logs import plain
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.run.metrics import HistoryReader, Line
from fedstride.launch import Launch
from fedstride.launch.local import run_locally
from fedstride.monitor.watching import Monitors

JOB = Path(__file__).parents[1] / "tasks" / "digits.toml"
DEFAULT = "stride-plus"
ALGORITHMS = {DEFAULT: DEFAULT, "stride": "stride", "fedavg": "FedAvg"}
TARGET = 0.9


def compare(folder: Path | None, settings: Sequence[str], device: str) -> None:
    if read_job(JOB, settings).algorithm.name != DEFAULT:
        raise FedstrideError("The demo compares three algorithms, so it takes no algorithm.name.")
    jobs = {name: read_job(JOB, [*settings, f"algorithm.name={name}"]) for name in ALGORITHMS}
    if folder is None:
        Path("runs").mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="demo-", dir="runs"))
    console = Console(markup=False, highlight=False, emoji=False)
    count = jobs[DEFAULT].workers.count
    console.print(f"Handwritten digits at {count} sites, each of which holds only some digits.")
    curves = {}
    for name, job in jobs.items():
        console.print(f"Training with {ALGORITHMS[name]}: a coordinator and {count} workers...")
        state = CoordinatorFolder(folder / name)
        run_locally(Launch(job, JOB.parent, state, device, None, Monitors()), quiet=True)
        lines = HistoryReader(state.metrics, Line)
        curves[name] = [line.holdout["accuracy"] or 0 for line in lines]

    console.print("\nAccuracy on held-out digits")
    console.print(_table(curves))
    console.print()
    for name, curve in curves.items():
        reached = next((number for number, value in enumerate(curve, 1) if value >= TARGET), None)
        outcome = f"needed {reached} rounds" if reached else f"needs over {len(curve)} rounds"
        console.print(f"{ALGORITHMS[name]} {outcome} to reach {TARGET:.0%}.")
    model = plain(str(CoordinatorFolder(folder / DEFAULT).model))
    console.print(f"\nThe {DEFAULT} model is {model}", soft_wrap=True)


def _table(curves: dict[str, list[float]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in ("round", *ALGORITHMS.values()):
        table.add_column(title, justify="right")
    rows = list(zip_longest(*curves.values()))  # either may have stopped early
    for number, accuracies in enumerate(rows, 1):
        if number in (1, 2, 3, len(rows)) or number % 5 == 0:
            table.add_row(
                str(number), *("" if each is None else f"{each:.1%}" for each in accuracies)
            )
    return table
