"""Gives every method the same search, with the same budget, on a seed that is never reported."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from benchmarks.convergence.trials import TUNING_SEED, Curve, Setting, trial
from fedstride.common.job.schema import BUILT_IN

TRIALS = 8
AVERAGE, KEEP_OPTIMIZER = "algorithm.average", "local.keep_optimizer"
LOCAL_MOMENTUM = "options.local_momentum"
YARDSTICK, OURS = "fedavg", "stride-plus"
Keys = dict[str, Any]
Cost = Callable[[Keys, float], tuple[float, ...]]
"""Of keys, given the rounds to beat. Lower is better."""


class Axis(NamedTuple):
    values: Sequence[Any]
    first: Any


class Method(NamedTuple):
    keys: Keys
    axes: Mapping[str, Axis] = {}
    """What is tuned besides the learning rate."""
    first_rate: float = 1.0
    """As a share of FedAvg's tuned one."""
    is_helped: bool = False
    """Whether it also gets the average and kept optimiser state, where they help."""


_ADAPTIVE = {
    "algorithm.lr": Axis((0.003, 0.01, 0.02, 0.04, 0.1), 0.02),
    "algorithm.momentum": Axis((0.0, 0.5, 0.8, 0.9), 0.8),
}
_MOMENTA = 0.5, 0.7, 0.8, 0.9, 0.95
_HELPED = {
    "helped fedavg": Method({"algorithm.name": "fedavg"}),
    "local momentum": Method({"algorithm.name": "fedavg"}, {LOCAL_MOMENTUM: Axis(_MOMENTA, 0.7)}),
    "fedprox": Method(
        {"algorithm.name": "fedprox"}, {"algorithm.mu": Axis((0.001, 0.01, 0.1), 0.01)}
    ),
    "fedavgm": Method(
        {"algorithm.name": "fedavgm"},
        {
            "algorithm.momentum": Axis(_MOMENTA, 0.8),
            "algorithm.nesterov": Axis((False, True), True),
        },
        0.5,
    ),
    "fedadam": Method({"algorithm.name": "fedadam"}, _ADAPTIVE, 0.5),
    "fedyogi": Method({"algorithm.name": "fedyogi"}, _ADAPTIVE, 0.5),
    "scaffold": Method(
        {"algorithm.name": "scaffold"}, {"algorithm.lr": Axis((1.0, 1.5, 2.0), 1.0)}, 0.5
    ),
    "fedacg": Method(
        {"algorithm.name": "fedacg"},
        {
            "algorithm.momentum": Axis((0.5, 0.7, 0.85, 0.9, 0.95), 0.85),
            "algorithm.mu": Axis((0.001, 0.01, 0.1), 0.01),
        },
        0.5,
    ),
}
METHODS = {
    YARDSTICK: Method({"algorithm.name": "fedavg"}),
    **{name: method._replace(is_helped=True) for name, method in _HELPED.items()},
    "stride": Method({"algorithm.name": "stride"}, {}, 0.5),
    OURS: Method({"algorithm.name": "stride-plus"}, {}, 2.0),
}
RIVALS = [YARDSTICK, *_HELPED]


def _from_ablations(name: str, like: Method, **arguments: Any) -> Method:
    keys = {f"algorithm.{key}": value for key, value in arguments.items()}
    return like._replace(keys={"algorithm.name": f"benchmarks.convergence.ablations:{name}"} | keys)


def _without(name: str) -> Method:
    return _from_ablations(name, METHODS[OURS], **BUILT_IN[OURS])


def _with(key: str, value: Any) -> Method:
    return METHODS[OURS]._replace(keys=METHODS[OURS].keys | {key: value})


ABLATIONS = {
    "Without the preconditioner": _with("algorithm.precondition", False),
    "Without momentum": _with("algorithm.momentum", 0.0)._replace(first_rate=1.0),
    "Without the ramp": _without("NoRamp"),
    "Without the schedule": _without("NoSchedule")._replace(first_rate=0.7),
    "Without the look-ahead": _without("NoLookAhead"),
    "Without the average": _with(AVERAGE, False),
    "Without the changes to Adam": _without("NoAdamChanges"),
    "FedAvg, preconditioned": _from_ablations("PreconditionedFedAvg", METHODS["helped fedavg"]),
    "FedACG, preconditioned": _from_ablations("PreconditionedFedACG", METHODS["fedacg"]),
}


def peak(curve: Curve, setting: Setting) -> float:
    return max(curve.smoothed(setting.rounds), default=-math.inf)


def tuned(setting: Setting, name: str) -> Keys:
    """FedAvg is tuned to get as far as it can, and every other method to get there soonest."""

    def curve(keys: Keys, *limits: float) -> Curve:
        return trial(setting.job(keys, TUNING_SEED, "validation"), setting.metric, *limits)

    if name == YARDSTICK:
        return _search(METHODS[name], setting.rate, lambda keys, _: (-peak(curve(keys), setting),))
    fedavg = tuned(setting, YARDSTICK)
    target = peak(curve(fedavg), setting)

    def cost(keys: Keys, to_beat: float) -> tuple[float, ...]:
        run = curve(keys, target, to_beat - 1)  # a tie does not win
        rounds = run.rounds_to(target, setting.rounds)
        return rounds, -peak(run, setting) if rounds == math.inf else 0

    method = (METHODS | ABLATIONS)[name]
    rate = fedavg["local.lr"] * method.first_rate
    if not method.is_helped:
        return _search(method, rate, cost)
    # The average helps nearly always. Kept state may move the best rate, so it is tried first too.
    has_state = setting.has_optimizer_state or LOCAL_MOMENTUM in method.axes
    kept = [KEEP_OPTIMIZER] * has_state
    first = _flip(_first(method, rate) | {AVERAGE: True}, kept, cost)
    return _flip(_search(method._replace(keys=first), rate, cost), [*kept, AVERAGE], cost)


def _first(method: Method, rate: float) -> Keys:
    firsts = {key: axis.first for key, axis in method.axes.items()}
    return method.keys | firsts | {"local.lr": on_grid(rate)}


def _flip(best: Keys, switches: Sequence[str], cost: Cost) -> Keys:
    """Flips each switch in turn, if that helps. These runs are not among the TRIALS."""
    for switch in switches:
        flipped = best | {switch: True}
        if switch in best:
            del flipped[switch]
        least = cost(best, math.inf)
        if cost(flipped, least[0]) < least:
            best = flipped
    return best


def _search(method: Method, rate: float, cost: Cost) -> Keys:
    """Walks each axis in turn while that helps. Trials left over go to finer learning rates."""
    best = _first(method, rate)
    tried, least = [best], cost(best, math.inf)

    def walk(key: str, following: Callable[[Any], Any]) -> None:
        nonlocal best, least
        while len(tried) < TRIALS and (value := following(best[key])) is not None:
            if (keys := best | {key: value}) in tried:
                return
            tried.append(keys)
            if not (found := cost(keys, least[0])) < least:
                return
            best, least = keys, found

    for factor in (2, math.sqrt(2)):
        for change in (factor, 1 / factor):
            walk("local.lr", lambda rate, change=change: on_grid(rate * change))
        for key, (values, _) in method.axes.items():
            walk(key, dict(pairwise(values)).get)
            walk(key, dict(pairwise(reversed(values))).get)
    return best


def on_grid(rate: float) -> float:
    """The nearest 0.1 times a power of the square root of 2."""
    return float(f"{0.1 * 2 ** (round(2 * math.log2(rate / 0.1)) / 2):.3g}")
