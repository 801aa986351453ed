"""FedAvg as a plain loop on one thread. Arguments: the plan."""

import random
import sys
import time

import torch

from benchmarks.programs.sites.learning import mlp, save_outcome, shares, train_epoch
from benchmarks.programs.sites.plan import Plan


def main(plan: Plan) -> None:
    model, round_ends = mlp(), []
    weights = mlp().state_dict()
    for _ in range(plan.rounds):
        chosen = random.sample(shares(plan.sites), plan.per_round)
        mean = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
        for share in chosen:
            model.load_state_dict(weights)
            train_epoch(model, share)
            for name, tensor in model.state_dict().items():
                mean[name].add_(tensor, alpha=1 / plan.per_round)  # the sites are of one size
        weights = mean
        round_ends.append(time.time())
    save_outcome(weights, round_ends)


if __name__ == "__main__":
    main(Plan(*map(int, sys.argv[1:])))
