"""Seeds the generators that a user's task may draw from."""

import random

import numpy as np
import torch

from fedstride.common.seeds import derive
from fedstride.common.training.devices import accelerators


def seed_everything(seed: int, *purpose: int | str) -> None:
    derived = derive(seed, *purpose)
    random.seed(derived)
    np.random.seed(derived % 2**32)
    # torch.manual_seed spends a millisecond on devices that are not there.
    (torch.manual_seed if accelerators() else torch.default_generator.manual_seed)(derived)
