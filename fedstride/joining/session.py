"""A session whose model and training are a script's."""

from typing import NamedTuple

from torch import nn

from fedstride.common.errors import SharedError
from fedstride.common.tensors.manifest import Manifest
from fedstride.joining.model import adopt, weights_of
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.rpc.directives import Withdrawn
from fedstride.worker.training.hooks import Check, Inputs
from fedstride.worker.training.session import Session, read_recipe


class ScriptSession(Session):
    def __init__(self, run_info: pb.RunInfo, model: nn.Module) -> None:
        weights, recipe = weights_of(model), read_recipe(run_info)
        adopt(weights, Manifest.from_proto(run_info.manifest), recipe)
        if recipe.privacy.per_example:
            raise SharedError(
                "The job sets privacy.per_example, which a loop of your own cannot give. Run its "
                "task with `fedstride worker`."
            )
        super().__init__(run_info, weights)


class RoundWork(NamedTuple):
    """An assignment, with all that the script needs to carry it out."""

    session: ScriptSession
    assignment: pb.Assignment
    inputs: Inputs
    check: Check = lambda: None

    def is_withdrawn(self) -> bool:
        try:
            self.check()
        except Withdrawn:
            return True
        return False
