"""Takes optimisers and their schedulers back to their start, for a model of the site's own."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Adagrad, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from fedstride.joining.hooks import innermost


def rewinder(optimizers: Sequence[Optimizer], schedulers: Sequence[Any] = ()) -> Callable[[], None]:
    """Notes their present settings. The function that it returns puts those back, with no state."""
    optimizers = [innermost(each) for each in optimizers]
    settings = [[_settings(group) for group in each.param_groups] for each in optimizers]
    states = [copy.deepcopy(each.state_dict()) for each in schedulers]

    def rewind() -> None:
        for optimizer, groups in zip(optimizers, settings, strict=True):
            for group, first in zip(optimizer.param_groups, groups, strict=False):
                group.update(_settings(first))
            optimizer.state.clear()
            if isinstance(optimizer, Adagrad):  # it alone fills its state when it is made
                optimizer.state.update(Adagrad(optimizer.param_groups).state)
        for scheduler, state in zip(schedulers, states, strict=True):
            scheduler.load_state_dict(copy.deepcopy(state))
            if isinstance(scheduler, LambdaLR) and scheduler.last_epoch:  # noted after a resume
                scheduler.last_epoch = -1
                scheduler.step()

    return rewind


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
