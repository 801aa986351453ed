"""A session whose model and training are a script's."""

from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from fedstride.common.tensors.manifest import Manifest
from fedstride.joining.model import adopt, weights_of
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.rpc.directives import Withdrawn
from fedstride.worker.training.hooks import Inputs
from fedstride.worker.training.session import Session, read_recipe


class ScriptSession(Session):
    def __init__(self, run_info: pb.RunInfo, model: nn.Module) -> None:
        self.weights, self.recipe = weights_of(model), read_recipe(run_info)
        adopt(self.weights, Manifest.from_proto(run_info.manifest), self.recipe)
        super().__init__(run_info, self.weights)
        self.hooks = self._hooks


class RoundWork(NamedTuple):
    """An assignment, with all that the script needs to carry it out."""

    session: ScriptSession
    assignment: pb.Assignment
    inputs: Inputs
    check: Callable[[], None] = lambda: None

    def is_withdrawn(self) -> bool:
        try:
            self.check()
        except Withdrawn:
            return True
        return False
