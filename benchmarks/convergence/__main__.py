"""Tunes and compares the algorithms. Finished runs are kept, so it can be stopped and continued."""

import argparse
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path

from benchmarks.convergence import never_worse, plots, seconds, traffic
from benchmarks.convergence.language import NOUNS
from benchmarks.convergence.results import outcome
from benchmarks.convergence.settings import DESIGN, HELD_OUT, SETTINGS, UNTUNED
from benchmarks.convergence.tables import Comparison, Outcomes
from benchmarks.convergence.tasks import SHAKESPEARE
from benchmarks.convergence.trials import KEPT, on_every_core
from benchmarks.convergence.tuning import ABLATIONS, METHODS, OURS, RIVALS, YARDSTICK

STUDIES = "rounds", "parts", "never-worse", "bytes", "seconds"
TASK_GROUPS = {"design": DESIGN, "held-out": HELD_OUT, "untuned": UNTUNED}
METHOD_GROUPS = {"rivals": RIVALS, "ablations": ABLATIONS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    every_task, every_method = [*(SETTINGS | UNTUNED)], [*METHODS, *ABLATIONS]
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=STUDIES)
    parser.add_argument(
        "--tasks",
        nargs="+",
        choices=[*TASK_GROUPS, *every_task],
        help="by default all, but only the design tasks for parts",
    )
    parser.add_argument(
        "--methods",
        nargs="+",
        choices=[*METHOD_GROUPS, *every_method],
        help="by default all; fedavg always runs, since it sets the targets",
    )
    given = parser.parse_args()
    tasks = _expanded(given.tasks or every_task, TASK_GROUPS)
    methods = _expanded(given.methods or every_method, METHOD_GROUPS) | {YARDSTICK}
    if "transformer" in tasks and not Path(os.environ.get(SHAKESPEARE, "")).is_file():
        parser.error(f"set {SHAKESPEARE} to the path of Tiny Shakespeare's input.txt")
    if tasks & {"encoder", "lora"} and not NOUNS.is_file():
        parser.error(f"{NOUNS} is missing; install wordnet-base, or set WORDNET to its folder")
    tuned_tasks = _among(SETTINGS, tasks)

    if "rounds" in given.studies and tuned_tasks:
        _rounds(_among(METHODS, methods), tuned_tasks)
    if "parts" in given.studies and (some := tuned_tasks if given.tasks else [*DESIGN]):
        parts = _among([YARDSTICK, OURS, *ABLATIONS], methods)
        _show(Comparison(_outcomes(parts, some), parts, some).rounds(with_leads=False))
    if "never-worse" in given.studies and (some := _among(UNTUNED, tasks)):
        _show(never_worse.study(some, with_ours=OURS in methods))
    # These go last, since a process that has run a simulation holds threads, and must not fork.
    if "bytes" in given.studies and OURS in methods:
        _show(traffic.study())
    if "seconds" in given.studies and OURS in methods and tuned_tasks:
        _show(seconds.study(_outcomes(seconds.TIMED, tuned_tasks), tuned_tasks))


def _rounds(methods: Sequence[str], tasks: Sequence[str]) -> None:
    found = _outcomes(methods, tasks)
    for group in (DESIGN, HELD_OUT):
        if some := _among(group, tasks):
            tables = Comparison(found, methods, some)
            _show(tables.rounds(), tables.quality(), tables.traffic(), tables.keys())
    plots.draw(Comparison(found, methods, tasks), picture := KEPT / "convergence.png")
    _show(f"The plots are in {picture}.")


def _outcomes(methods: Sequence[str], tasks: Sequence[str]) -> Outcomes:
    """The slow tasks start first, so that the cores end together."""
    # FedAvg sets every target, so it goes before the others, or each core would tune it again.
    found = on_every_core(outcome, product([YARDSTICK], reversed(tasks)))
    others = [name for name in reversed(methods) if name != YARDSTICK]
    return found | on_every_core(outcome, product(others, reversed(tasks)))


def _expanded(names: Iterable[str], groups: Mapping[str, Iterable[str]]) -> set[str]:
    return {member for name in names for member in groups.get(name, [name])}


def _among(names: Iterable[str], chosen: Iterable[str]) -> list[str]:
    return [name for name in names if name in chosen]


def _show(*texts: str) -> None:
    print(*texts, sep="\n\n", end="\n\n", flush=True)


if __name__ == "__main__":
    main()
