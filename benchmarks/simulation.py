"""Times simulations of many sites, beside Flower's on Ray: `python -m benchmarks.simulation`."""

import argparse
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import environments
from benchmarks.contenders import simulators
from benchmarks.contenders.simulators import Outcome
from benchmarks.programs.sites.plan import Plan
from benchmarks.report import table

BASELINE = "fedstride"
CONTENDERS: dict[str, Callable[[Plan, Path], Outcome]] = {
    BASELINE: partial(simulators.fedstride, algorithm="stride-plus"),
    "fedstride-stride": partial(simulators.fedstride, algorithm="stride"),
    "fedstride-fedavg": partial(simulators.fedstride, algorithm="fedavg"),
    "loop": simulators.loop,
    "flower": partial(simulators.flower, engine="run_simulation"),
    "flower-legacy": partial(simulators.flower, engine="start_simulation"),
}
# Each case's plan, and who takes part.
CASES = {
    "100": (Plan(sites=100, per_round=10, rounds=50), list(CONTENDERS)),
    "10000": (Plan(sites=10_000, per_round=100, rounds=100), [BASELINE]),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="sites")
    parser.add_argument("--rounds", type=int, help="too few fail the check that the model learned")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=environments.DEFAULT_FOLDER)
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if arguments.rounds is not None and arguments.rounds <= simulators.WARM_UP:
        parser.error(f"--rounds must be above the {simulators.WARM_UP} that warm up")
    return arguments


def markdown(plan: Plan, repeats: Mapping[str, Sequence[Outcome]]) -> str:
    """Of the medians over the repeats."""
    medians = {
        name: Outcome(*map(median, zip(*map(astuple, outcomes), strict=True)))
        for name, outcomes in repeats.items()
    }
    ours, rows = medians.get(BASELINE), []
    for name, each in medians.items():
        ratio = f"{each.round_seconds / ours.round_seconds:.2f}x" if ours else "-"
        times = each.round_seconds, ratio, each.command_seconds
        rows.append([name, *times, f"{each.accuracy:.1%}", each.peak_mb, each.state_mb or "-"])
    work = f"{plan.sites:,} sites, {plan.per_round} a round, {plan.rounds} rounds"
    titles = "Seconds a round", f"Over {BASELINE}'s", "Seconds in all", "Accuracy"
    return table([work, *titles, "Peak MB, all processes", "State MB"], rows)


def main() -> None:
    arguments = parse_arguments()
    chosen = {
        case: names
        for case in arguments.cases
        if (names := [name for name in arguments.contenders if name in CASES[case][1]])
    }
    if not chosen:
        raise SystemExit(f"Only {BASELINE} takes part in that case.")
    environments.require_peers(set().union(*chosen.values()), arguments.folder)
    for case, names in chosen.items():
        plan = CASES[case][0]
        plan = plan._replace(rounds=arguments.rounds or plan.rounds)
        repeats: dict[str, list[Outcome]] = {name: [] for name in names}
        # Interleaved, so that a slow spell of the machine falls on every contender.
        for repeat in range(1, arguments.repeats + 1):
            for name in names:
                print(f"Repeat {repeat}: {plan.sites:,} sites, {name}", file=sys.stderr)
                repeats[name].append(CONTENDERS[name](plan, arguments.folder))
        print(markdown(plan, repeats), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
