"""Gives the observers of a quantisation-aware model their shapes, with no data."""

from typing import Any

import torch
from torch import nn


@torch.no_grad()
def size_observers(model: nn.Module) -> None:
    """Shows each empty observer its layer's weight, as the first forward pass would.

    An observer with a range for each channel is empty until then, and a manifest's shapes are
    fixed before any site trains.
    """
    layer: Any
    for layer in model.modules():
        quantiser: Any = layer._modules.get("weight_fake_quant")
        observer = getattr(quantiser, "activation_post_process", None)
        if (lowest := getattr(observer, "min_val", None)) is None or lowest.numel():
            continue
        weight = layer.weight
        if norm := layer._modules.get("bn"):  # a fused layer folds it into the weight
            factor = norm.weight / (norm.running_var + norm.eps).sqrt()
            weight = weight * factor.reshape(-1, *[1] * (weight.ndim - 1))
        observes, quantises = bool(quantiser.observer_enabled), bool(quantiser.fake_quant_enabled)
        quantiser.enable_observer()
        quantiser.enable_fake_quant()
        quantiser(weight)
        quantiser.enable_observer(observes)
        quantiser.enable_fake_quant(quantises)
