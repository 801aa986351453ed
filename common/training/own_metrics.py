"""A task's own torchmetrics objects, whose summed states travel in the tally."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedstride.common.errors import SharedError, users_code
from fedstride.common.scoring import wide
from fedstride.common.scoring.tally import State, Tally, read_layout
from fedstride.common.tensors.dtypes import Array


def check_own(own: Mapping[str, Any]) -> None:
    """Refuses an object whose states do not all add up."""
    for name, metric in own.items():
        states = list(_states(metric)) if isinstance(metric, nn.Module) else []
        if not states:
            raise SharedError(f"The task's score {name!r} is not a torchmetrics object with state.")
        for _, holder, state in states:
            summed = getattr(holder._reductions[state], "__name__", "") == "dim_zero_sum"
            if not summed or not isinstance(getattr(holder, state), Tensor):
                raise SharedError(
                    f"The task's score {name!r} cannot be pooled, because its state {state!r} is "
                    "not a sum, and a list would send each prediction. Build it with thresholds= "
                    "if it takes that, or name a built-in score under scores in the job."
                )


def own_parts(own: Mapping[str, Any]) -> tuple[tuple[State, ...], dict[str, Array | int]]:
    """The objects' states, and their parts of a tally."""
    states: list[State] = []
    parts: dict[str, Array | int] = {}
    for name in sorted(own):
        for path, holder, state in _states(own[name]):
            tensor = getattr(holder, state).detach().cpu()
            real = tensor.is_floating_point()
            values = (tensor.double() if real else tensor.long()).numpy().ravel()
            finite = np.abs(values) < wide.LARGEST
            words = wide.encode(np.where(finite, values, 0)) if real else values
            parts[f"state {len(states)}"] = words
            parts[f"state {len(states)} not_finite"] = int(not finite.all())
            states.append(State(metric=name, name=path, shape=tuple(tensor.shape), real=real))
    return tuple(states), parts


def own_scores(tally: Tally, own: Mapping[str, Any]) -> dict[str, float]:
    """What the objects compute from the tally's states. They are left reset."""
    states, parts = read_layout(tally.layout).states, tally.parts()
    places = [(name, *place) for name in sorted(own) for place in _states(own[name])]
    if [place[:2] for place in places] != [(state.metric, state.name) for state in states]:
        raise SharedError(
            "The tally holds the states of other torchmetrics objects than the task's."
        )
    scores: dict[str, float] = {}
    not_finite = set()
    with users_code():
        for metric in own.values():
            metric.reset()
        for index, (name, _, holder, attribute) in enumerate(places):
            words, state = parts[f"state {index}"], states[index]
            values = wide.decode_floats(words).reshape(state.shape) if state.real else words
            dtype = getattr(holder, attribute).dtype if holder.device.type == "mps" else None
            setattr(holder, attribute, torch.tensor(values, dtype=dtype, device=holder.device))
            holder._update_count = 1  # or compute() warns that it has seen nothing
            holder._to_sync = False  # the states are pooled already
            if parts[f"state {index} not_finite"]:
                not_finite.add(name)
        for name, metric in own.items():
            for key, value in _named(name, metric.compute()):
                scores[key] = math.nan if name in not_finite else value
            metric.reset()
        for _, _, holder, _ in places:
            holder._to_sync = holder.sync_on_compute
    return scores


def _states(metric: nn.Module) -> Iterator[tuple[str, Any, str]]:
    """The path, holder and attribute of each state, also within collections and wrappers."""
    for path, holder in metric.named_modules():
        for state in getattr(holder, "_reductions", ()):
            yield f"{path}.{state}".lstrip("."), holder, state


def _named(name: str, result: Any) -> Iterator[tuple[str, float]]:
    """Each number of a result, named by its keys and indices."""
    if isinstance(result, Tensor):
        result = result.item() if result.numel() == 1 else result.tolist()
    if isinstance(result, (Mapping, list, tuple)):
        for key, value in result.items() if isinstance(result, Mapping) else enumerate(result):
            yield from _named(f"{name}_{key}", value)
    else:
        yield name, float(result)
