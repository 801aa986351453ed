"""Seeds the generators that a user's task may draw from."""

import random

import numpy as np
import torch

from fedstride.common.seeds import derive


def seed_everything(seed: int, *purpose: int | str) -> None:
    derived = derive(seed, *purpose)
    random.seed(derived)
    np.random.seed(derived % 2**32)
    torch.manual_seed(derived)
