"""A linear regression on lopsided inputs, and stride-plus on it with whole matrices."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedstride

ROUNDS, STEPS, RATE, WIDTH, RANK = 4, 2, 0.05, 6, 3


def rows(index):
    """A site's inputs, and two outcomes beside them."""
    dice = torch.Generator().manual_seed(index)
    inputs = torch.randn(16, WIDTH - 1, generator=dice) * torch.tensor([4, 2, 1, 0.5, 0.5]) + index
    return torch.cat([inputs, inputs[:, 2:4] - inputs[:, :2]], 1)


def error(model, batch):
    return (model(batch[:, :-2]).float() - batch[:, -2:]).square().mean()


def filled(layer=None):
    layer = layer or nn.Linear(WIDTH - 1, 2)
    for parameter in layer.parameters():
        nn.init.constant_(parameter, 0.1)
    return layer


class Skewed(fedstride.Task):
    def model(self):
        return filled()

    def train_data(self, site):
        return TensorDataset(rows(site.index))

    def loss(self, model, batch):
        return error(model, batch[0])


def flat(weight, bias):
    return torch.cat([weight, bias[:, None]], 1).detach().cpu().numpy()


def by_definition(sites=1, *, precondition=True):
    """The last mean, with the bias as the last column."""
    data = [rows(index).double().numpy() for index in range(sites)]
    data = [(np.insert(each[:, :-2], WIDTH - 1, 1, axis=1), each[:, -2:]) for each in data]
    moments = np.mean([x.T @ x / (x * x).sum() for x, _ in data], axis=0)
    basis = np.random.RandomState(0).standard_normal((WIDTH, RANK))
    history, shrink, gain, alignment = [np.full((2, WIDTH), 0.1)] * 2, np.eye(WIDTH), 1, 0
    plain, backoff = 0, 1
    for age in range(ROUNDS):
        anchor, start = history[-2:]
        momentum = age / (age + 4)
        pace = np.interp(alignment, [0.25, 0.6], [backoff * 0.5 / np.sqrt(1 + age / 10), 1])
        method = shrink, gain, plain, pace, momentum
        updates, agreements = zip(
            *(_train(start, anchor, *each, *method) for each in data), strict=True
        )
        plain = np.interp(np.mean(agreements), [0.5, 0.8], [0, 1])
        history.append(np.mean(updates, axis=0))
        last, added = start - anchor, history[-1] - start - momentum * (start - anchor)
        cosine = age and np.vdot(added, last) / np.linalg.norm(added) / np.linalg.norm(last)
        alignment = min(cosine, alignment + 0.4)
        backoff = np.clip(backoff * np.exp(alignment), 0.3, 1)
        if precondition:
            basis = np.linalg.qr(basis)[0]
            product = moments @ basis
            core = basis.T @ product * (1 + 0.002 * np.eye(RANK))
            shrink, gain = _preconditioner(product @ np.linalg.inv(core) @ product.T)
            basis = product
    return history[-1]


def _preconditioner(approximation):
    shares, vectors = (each[..., -RANK:] for each in np.linalg.eigh(approximation))
    rest, damping = 1 - shares.sum(), 0.2 / WIDTH
    f = np.minimum(1, (damping + rest / (WIDTH - RANK)) / (damping + shares))
    return np.eye(WIDTH) - vectors @ np.diag(1 - f) @ vectors.T, 1 / (f @ shares + rest)


def _train(start, anchor, x, y, shrink, gain, plain, pace, momentum):
    """A site's update, and the cosine of its descent with the last move, along what is shrunk."""
    w, before, after, descent = start, 0, 0, 0
    for _ in range(STEPS):
        gradient = (w @ x.T - y.T) @ x / len(x)
        before += np.vdot(gradient, gradient)
        after += np.vdot(gradient, gradient @ shrink)
        shrunk, descent = min(gain, before / after) * gradient @ shrink, descent - gradient
        v = w - RATE * pace * (plain * gradient + (1 - plain) * shrunk)
        w = anchor + (1 + momentum) ** (1 / STEPS) * (v - anchor)
    both = np.stack([descent, start - anchor])
    products = np.einsum("aij,jk,bik->ab", both, np.eye(WIDTH) - shrink, both)
    return w, products[0, 1] and products[0, 1] / np.sqrt(products[0, 0] * products[1, 1])
