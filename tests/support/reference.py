"""Rounds in plain Python floats, from the methods' definitions alone."""

import math

import numpy as np
from safetensors.numpy import save

STRIDE = {"name": "stride"}


def pace(number):
    """What `stride-plus` multiplies a round's learning rate by, until its moves line up."""
    return 0.5 / math.sqrt(1 + (number - 1) / 10)


def averaged(means):
    """The model that `stride-plus` serves after these rounds."""
    model = 0
    for number, mean in enumerate(means, 1):
        model = mean + (number - 1) / (number + 6) * (model - mean)
    return model


def sketch_bytes(numbers):
    """What a sketch adds to an update, and to a download, where it has a header."""
    return 2 * numbers, len(save({"sketch": np.zeros(numbers, np.float16)}))


def globals_of(participants, sizes, *, batch_size, lr, momentum=0.8, beta=None):
    """Every global of the Bowl task under `stride`, given the sites of each round."""
    history, last_counted = [[1.0, 1.0, 1.0]], {}
    for t, sites in enumerate(participants, 1):
        returned = {}
        for i in sites:
            steps, w = math.ceil(sizes[i] / batch_size), history[-1]
            for _ in range(steps):
                w = [x - lr * (i + 1) * (x - c) for x, c in zip(w, target(i), strict=True)]
                if i in last_counted:
                    anchor, gap = history[last_counted[i] - 1], t - last_counted[i]
                    b = beta or (1 + momentum / gap) ** (1 / steps) - 1
                    w = [v + b * (v - a) for v, a in zip(w, anchor, strict=True)]
            returned[i], last_counted[i] = w, t
        total = sum(sizes[i] for i in sites)
        history.append([sum(sizes[i] * returned[i][j] for i in sites) / total for j in range(3)])
    return history


def target(i):
    return [i + 1, -2 * i, 0.5]


def loss(w, i):
    return (i + 1) / 2 * sum((x - c) ** 2 for x, c in zip(w, target(i), strict=True))


def participants(lines):
    return [[int(name.removeprefix("site-")) for name in line["workers"]] for line in lines]
