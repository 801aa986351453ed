"""Loss by round of examples/lora, ours beside FedAvg: `python -m benchmarks.lora`."""

import os
import tempfile
from statistics import median

import fedstride
from benchmarks.convergence.tasks import SHAKESPEARE
from benchmarks.report import table

JOB, SITES = "examples/lora/job.toml", 4
RATES = 0.001, 0.002, 0.004


def history(algorithm: str, rate: float) -> list[dict]:
    with tempfile.TemporaryDirectory() as state:
        workers = {"data": [os.environ[SHAKESPEARE]] * SITES}
        return fedstride.simulate(
            JOB, state=state, algorithm=algorithm, local={"lr": rate}, workers=workers, quiet=True
        ).history


def main() -> None:
    rows = []
    for algorithm in ("fedavg", "stride", "stride-plus"):
        for rate in RATES:
            lines = history(algorithm, rate)
            losses = [f"{line['test']['loss']:.3f}" for line in lines]
            up, down, seconds = (
                median(line[key] for line in lines) for key in ("bytes_up", "bytes_down", "seconds")
            )
            rows.append([f"`{algorithm}`, {rate}", *losses, f"{up:,.0f} / {down:,.0f}", seconds])
    numbers = [str(line["round"]) for line in lines]
    print(table(["Test loss after round", *numbers, "Bytes up / down", "Seconds"], rows))


if __name__ == "__main__":
    main()
