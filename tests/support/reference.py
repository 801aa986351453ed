"""The Bowl task's rounds in plain Python floats, from the method's definition alone."""

import math


def globals_of(participants, sizes, *, batch_size, lr, momentum=0.8, beta=None):
    """Every global from the first, given the sites that took part in each round."""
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
