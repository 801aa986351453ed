"""One example has no variance, so BatchNorm refuses to train on it."""

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def allow_lone_examples(model: nn.Module) -> bool:
    """Such a batch is normalised by the running statistics. Says if the model has BatchNorm."""
    layers = [module for module in model.modules() if isinstance(module, _BatchNorm)]
    paused: list[nn.Module] = []

    def before(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if layer.training and inputs and inputs[0].numel() == inputs[0].shape[1]:
            paused.append(layer.eval())

    def after(*_: object) -> None:
        while paused:
            paused.pop().train()

    for layer in layers:
        layer.register_forward_pre_hook(before)
        layer.register_forward_hook(after)
    return bool(layers)
