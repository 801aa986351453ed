"""Tunes and compares the algorithms. Finished runs are kept, so it can be stopped and continued."""

import argparse
import os
from itertools import product
from pathlib import Path

from benchmarks.convergence import plots, tables
from benchmarks.convergence.results import EVERY_SETTING, final_at, outcome
from benchmarks.convergence.settings import SETTINGS
from benchmarks.convergence.tasks import SHAKESPEARE
from benchmarks.convergence.trials import KEPT, on_every_core
from benchmarks.convergence.tuning import ABLATIONS, METHODS

STUDIES = "rounds", "parts", "averaging", "rates"
RATE_METHODS = "fedavg", "stride", "stride-plus", "Without the schedule"
RATE_FACTORS = [0.125, 0.25, 0.5, 1, 2, 4]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=STUDIES)
    studies = parser.parse_args().studies
    if not Path(os.environ.get(SHAKESPEARE, "")).is_file():
        parser.error(f"set {SHAKESPEARE} to the path of Tiny Shakespeare's input.txt")

    def show(*texts: str) -> None:
        print(*texts, sep="\n\n", end="\n\n", flush=True)

    # FedAvg sets every target, so it goes first, or each core would tune it again.
    found = on_every_core(outcome, product(SETTINGS, ["fedavg"]))
    if {"rounds", "averaging"} & set(studies):
        found |= on_every_core(outcome, product(SETTINGS, METHODS))
    if "rounds" in studies:
        each = tables.rounds, tables.quality, tables.megabytes, tables.keys
        plots.draw(found, picture := KEPT / "convergence.png")
        show(*(table(found) for table in each), f"The plots are in {picture}.")
    if "parts" in studies:
        lesser = on_every_core(outcome, product(SETTINGS, ["stride-plus", *ABLATIONS]))
        show(tables.parts(found | lesser))
    if "averaging" in studies:
        cases = product(SETTINGS, METHODS.keys() - {"stride-plus"}, [True])
        averaged = {case[:2]: each for case, each in on_every_core(outcome, cases).items()}
        show(tables.averaging(found, averaged))
    if "rates" in studies:
        finals = on_every_core(final_at, product(EVERY_SETTING, RATE_METHODS, RATE_FACTORS))
        show(tables.rates(finals, RATE_METHODS, RATE_FACTORS))


if __name__ == "__main__":
    main()
